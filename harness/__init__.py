"""What tests and benchmarks share: tiny checkpoints, a real server, workloads and load."""
