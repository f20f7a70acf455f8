# Ray lists its metrics endpoints in a file, and guards them with its token.
global:
  scrape_interval: 10s

scrape_configs:
  - job_name: compass
    authorization:
      credentials_file: /home/compass/.ray/auth_token # ~/.ray/auth_token of the user who runs Ray
    file_sd_configs:
      - files: [/tmp/ray/prom_metrics_service_discovery.json]
