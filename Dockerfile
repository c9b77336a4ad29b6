# One target for each image: gateway, scheduler, grammar, worker-cpu, worker-cuda and worker-npu.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm
# Must match the chip and the host's driver. torch-npu 2.13 is made for CANN 9.2.
ARG CANN_IMAGE=ascendai/cann:9.2.0-910b-ubuntu22.04-py3.11
# For the CPU and Ascend images. PyPI's torch is a CUDA build, on x86-64 and on Arm.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
# Blank for PyPI's torch, whose CUDA 13 needs driver 580. docs/deploy.md has one for older drivers.
ARG CUDA_TORCH_INDEX_URL=

# Each environment is built in two steps, so that a change of source reuses the large first one.

FROM ${PYTHON_IMAGE} AS build
WORKDIR /src
COPY pyproject.toml constraints.txt ./
COPY docker/install.sh docker/

FROM build AS build-gateway
RUN docker/install.sh dependencies gateway /opt/stanchion
COPY . .
RUN docker/install.sh package gateway /opt/stanchion

FROM build AS build-scheduler
RUN docker/install.sh dependencies scheduler /opt/stanchion
COPY . .
RUN docker/install.sh package scheduler /opt/stanchion

FROM build AS build-cpu
RUN apt-get update && apt-get install -y --no-install-recommends g++
ARG TORCH_INDEX_URL
RUN docker/install.sh dependencies cpu /opt/stanchion
COPY . .
RUN docker/install.sh package cpu /opt/stanchion

FROM build AS build-cuda
ARG CUDA_TORCH_INDEX_URL
RUN docker/install.sh dependencies cuda /opt/stanchion
COPY . .
RUN docker/install.sh package cuda /opt/stanchion

FROM ${CANN_IMAGE} AS cann
# The driver gives its devices to group 1000, and HCCL needs the user to be in /etc/passwd.
RUN { getent group 1000 || groupadd --gid 1000 HwHiAiUser; } \
    && useradd --uid 10001 --groups 1000 --home-dir /cache stanchion \
    && install -d -o stanchion /cache
COPY docker/with-cann.sh /usr/local/bin/with-cann
COPY docker/check_cann.py /usr/local/lib/
USER 10001
RUN with-cann python3 /usr/local/lib/check_cann.py

FROM cann AS build-npu
USER root
WORKDIR /src
COPY --from=build /src .
ARG TORCH_INDEX_URL
RUN docker/install.sh dependencies npu /opt/stanchion
COPY . .
RUN docker/install.sh package npu /opt/stanchion

FROM ${PYTHON_IMAGE} AS runtime
RUN useradd --uid 10001 --home-dir /cache stanchion && install -d -o stanchion /cache
COPY docker/healthcheck.py /usr/local/bin/healthcheck
ENV PATH=/opt/stanchion/bin:$PATH HF_HUB_DISABLE_PROGRESS_BARS=1 \
    STANCHION_HOST=0.0.0.0 STANCHION_PROBE_PORT=9000 STANCHION_LOG_FORMAT=json
USER 10001
EXPOSE 9000
ENTRYPOINT ["stanchion"]

FROM runtime AS gateway
COPY docker/with-keys-check.sh /usr/local/bin/with-keys-check
COPY --from=build-gateway /opt/stanchion /opt/stanchion
EXPOSE 8000
CMD ["gateway"]

FROM runtime AS scheduler
COPY --from=build-scheduler /opt/stanchion /opt/stanchion
CMD ["scheduler"]

FROM runtime AS worker-cuda
# Triton compiles its launcher when it first runs. The CUDA libraries come with torch.
USER root
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
USER 10001
COPY --from=build-cuda /opt/stanchion /opt/stanchion
# GKE mounts the driver there and tells nobody. Triton asks ldconfig, which knows where the NVIDIA
# Container Toolkit puts it, and then searches LD_LIBRARY_PATH.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["worker", "--device", "cuda"]

FROM cann AS worker-npu
COPY docker/healthcheck.py /usr/local/bin/healthcheck
COPY --from=build-npu /opt/stanchion /opt/stanchion
ENV PATH=/opt/stanchion/bin:$PATH HF_HUB_DISABLE_PROGRESS_BARS=1 \
    STANCHION_HOST=0.0.0.0 STANCHION_PROBE_PORT=9000 STANCHION_LOG_FORMAT=json
# CANN caches under the home folder, and needs a working one that it may write. Its logs and scratch
# files must be one machine's own, and pods may share /cache.
WORKDIR /cache
ENV ASCEND_WORK_PATH=/tmp/ascend
# Once more, since our numpy and others now come before the base's.
RUN with-cann python3 /usr/local/lib/check_cann.py
EXPOSE 9000
ENTRYPOINT ["with-cann", "stanchion"]
CMD ["worker", "--device", "npu"]

# xgrammar needs torch, so these two share their layers. Either can also run `serve MODEL`.
FROM runtime AS complete
COPY --from=build-cpu /opt/stanchion /opt/stanchion

FROM complete AS grammar
CMD ["grammar"]

FROM complete AS worker-cpu
CMD ["worker", "--device", "cpu"]
