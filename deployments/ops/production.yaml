# One machine under heavy traffic: `compass serve --config production.yaml`. Linux only.
# HAProxy replaces Serve's Python proxy.
http_options:
  host: 0.0.0.0 # so COMPASS_API_KEYS or COMPASS_API_KEYS_FILE must be set
  port: 8000

# serve_config.yaml explains these variables.
controller_options:
  runtime_env:
    env_vars:
      RAY_worker_niceness: "0"
      __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: deployments.patches.apply_patches
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_FREEZE_GC_ON_STARTUP: "1"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
      RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "134217728"

applications:
  - name: compass
    route_prefix: /
    import_path: deployments.build:ingress
    deployments:
      - name: ingress
        user_config:
          aliases:
            compass-latest: [compass-2.0.0, compass-1.6.0]

  - name: compass-2.0.0
    route_prefix: null
    import_path: deployments.build:version
    args: { version: compass-2.0.0, on_demand: true }
  - name: compass-1.6.0
    route_prefix: null
    import_path: deployments.build:version
    args: { version: compass-1.6.0, on_demand: true }
  - name: compass-1.2.0
    route_prefix: null
    import_path: deployments.build:version
    args: { version: compass-1.2.0, on_demand: true }
  - name: compass-1.0.0
    route_prefix: null
    import_path: deployments.build:version
    args: { version: compass-1.0.0, on_demand: true }
