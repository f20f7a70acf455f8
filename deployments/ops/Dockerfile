# This file has been linted, and has never been built. From the repository's root:
#   docker build -f deployments/ops/Dockerfile -t compass:0.4.0 .
#   docker run --gpus all --shm-size 2g --stop-timeout 150 -p 8000:8000 -e COMPASS_API_KEYS \
#     -v compass-cache:/home/compass/.cache compass:0.4.0
FROM python:3.14-slim

# Triton compiles a launcher with gcc, and KubeRay's probes call wget.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/compass
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY compass compass
COPY deployments deployments
RUN pip install --no-cache-dir -c constraints.txt ".[gpu]" && useradd --create-home --uid 1000 compass

# GKE mounts the NVIDIA driver here, and leaves it to the image to add it to the search paths.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin

USER 1000
WORKDIR /home/compass
# For KubeRay, which starts Ray itself: no usage reports, and no look-up of cloud metadata.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
RUN echo '{}' > ray_bootstrap_config.yaml && mkdir .cache

EXPOSE 8000
CMD ["compass", "serve", "--config", "/opt/compass/deployments/ops/production.yaml"]
