"""The ingress's part in learning: routing, sampling, recording and feedback."""
