# Compass on KubeRay 1.6 or later. This manifest has been linted, and has never been run.
# Build the Dockerfile, put the image's name below, and create the keys:
#   kubectl create secret generic compass-keys --from-file=keys=keys.txt
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: compass-cache # weights and compiled kernels, so that a new node does not fetch them again
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 100Gi }
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: compass
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000

    # serve_config.yaml explains these variables.
    controller_options:
      runtime_env:
        env_vars:
          RAY_worker_niceness: "0"
          __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: deployments.patches.apply_patches
          RAY_SERVE_FREEZE_GC_ON_STARTUP: "1"
          RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
          RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
          RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
          RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "134217728"
          RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: deployments.proxy.use_h11

    applications:
      - name: compass
        route_prefix: /
        import_path: deployments.build:ingress
        deployments:
          - name: ingress
            num_replicas: 2
            user_config:
              aliases:
                compass-latest: compass-2.0.0

      - name: compass-2.0.0
        route_prefix: null
        import_path: deployments.build:version
        args: { version: compass-2.0.0, gpus: 1, replicas: 1, max_replicas: 8 }
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          securityContext: &user { fsGroup: 1000 } # lets the image's user write to the cache
          containers:
            - name: ray-head
              image: compass:0.4.0
              env: &env
                - { name: COMPASS_API_KEYS_FILE, value: /etc/compass/keys }
                - { name: TRITON_CACHE_DIR, value: /home/compass/.cache/triton }
              volumeMounts: &mounts
                - { name: keys, mountPath: /etc/compass, readOnly: true }
                - { name: cache, mountPath: /home/compass/.cache }
              resources:
                limits: { cpu: "4", memory: 8Gi }
          volumes: &volumes
            - name: keys
              secret: { secretName: compass-keys }
            - name: cache
              persistentVolumeClaim: { claimName: compass-cache }
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            terminationGracePeriodSeconds: 150
            containers:
              - name: ray-worker
                image: compass:0.4.0
                env: *env
                volumeMounts: *mounts
                resources:
                  limits: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "1" }
            volumes: *volumes
