http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: compass
    route_prefix: /
    import_path: deployments.build:ingress
    deployments:
      - name: ingress
        user_config:
          aliases:
            compass-latest: compass-1.2.1

  - name: compass-1.2.1
    route_prefix: null
    import_path: deployments.build:version
    args: { version: versions/1.2.1 }
  - name: compass-1.6.0
    route_prefix: null
    import_path: deployments.build:version
    args: { version: compass-1.6.0, on_demand: true }
