# Compass on one machine, with a GPU or without. docs/operations.md explains every setting.
http_options:
  host: 127.0.0.1 # any other address needs COMPASS_API_KEYS
  port: 8000

controller_options:
  runtime_env:
    env_vars:
      # Ray's default of 15 starves requests on a busy machine.
      RAY_worker_niceness: "0"
      # Compass's patches to Serve, which docs/operations.md lists.
      __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: deployments.patches.apply_patches
      # These four make Serve faster.
      RAY_SERVE_FREEZE_GC_ON_STARTUP: "1"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
      RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
      # A call to a replica is otherwise capped at 4 MiB, which is less than a body may be.
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "134217728"
      # Without this, Serve's proxy drops the body of every request from Java.
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: deployments.proxy.use_h11

applications:
  - name: compass
    route_prefix: /
    import_path: deployments.build:ingress
    deployments:
      - name: ingress
        user_config:
          aliases:
            # The first that has a GPU, or else the last. What an alias names is loaded at start.
            compass-latest: [compass-2.0.0, compass-1.6.0]

  # One application for each version, so that changing one restarts no other.
  - name: compass-2.0.0
    route_prefix: null
    import_path: deployments.build:version
    args: { version: compass-2.0.0, on_demand: true }
  - name: compass-1.6.0
    route_prefix: null
    import_path: deployments.build:version
    args: { version: compass-1.6.0, on_demand: true }
  - name: compass-1.5.0
    route_prefix: null
    import_path: deployments.build:version
    args: { version: compass-1.5.0, on_demand: true }
  - name: compass-1.4.0
    route_prefix: null
    import_path: deployments.build:version
    args: { version: compass-1.4.0, on_demand: true }
  - name: compass-1.2.0
    route_prefix: null
    import_path: deployments.build:version
    args: { version: compass-1.2.0, on_demand: true }
  - name: compass-1.0.0
    route_prefix: null
    import_path: deployments.build:version
    args: { version: compass-1.0.0, on_demand: true }
  - name: compass-0.9.0
    route_prefix: null
    import_path: deployments.build:version
    args: { version: compass-0.9.0, on_demand: true }
  - name: compass-0.8.0
    route_prefix: null
    import_path: deployments.build:version
    args: { version: compass-0.8.0, on_demand: true }
