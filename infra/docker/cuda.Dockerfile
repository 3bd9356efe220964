# For the "gpu" worker and Kubernetes jobs. From the repository's root:
#   docker build -f infra/docker/cuda.Dockerfile -t ddpipe:cuda .
# The CUDA version must be the one that the pinned torch was built for, or flash-attn refuses to build.
ARG CUDA=13.0.1
FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04

# torch.compile needs a compiler and Python's headers at run time too.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/ddpipe/infra/constraints.txt
WORKDIR /opt/ddpipe
COPY infra/constraints.txt infra/

# flash-attn comes as source. Each job of its build takes several GB of memory; 80 is A100, 90 is H100.
ARG MAX_JOBS=4
ARG FLASH_ATTN_CUDA_ARCHS="80;90"
RUN pip install torch numpy ninja packaging psutil setuptools wheel \
    && pip install --no-build-isolation flash-attn==2.8.3

COPY pyproject.toml README.md LICENSE ./
COPY dashboards dashboards
COPY flows flows
COPY ddpipe ddpipe
RUN pip install . \
    && useradd --create-home --uid 10001 ddpipe \
    && install -d -o ddpipe /workspace

USER ddpipe
ENV DDPIPE_WORKSPACE=/workspace DO_NOT_TRACK=1 PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false
WORKDIR /workspace
CMD ["ddpipe", "worker", "gpu"]
