# For the "gpu" worker and Kubernetes jobs. From the repository's root:
#   docker build -f infra/docker/cuda.Dockerfile -t ddpipe:cuda .
# The CUDA version is the one that the pinned torch and the `flash` extra were built for.
ARG CUDA=13.0.1
FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04

# torch.compile needs a compiler and Python's headers at run time too.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
# The constraints apply only to the build. They would force a later `pip install transformers` to a very old release.
ARG PIP_CONSTRAINT=/opt/ddpipe/infra/constraints.txt
WORKDIR /opt/ddpipe
COPY infra/constraints.txt infra/

# A layer of its own, since it is large and seldom changes.
RUN pip install torch

COPY pyproject.toml README.md LICENSE ./
COPY dashboards dashboards
COPY flows flows
COPY ddpipe ddpipe
# transformers needs an older tokenizers, which does no harm here: the "cpu" pool tokenizes the corpus.
RUN sed --in-place '/^tokenizers==/d' infra/constraints.txt \
    && pip install '.[flash,fp8,s3,transformers]' \
    && useradd --create-home --uid 10001 ddpipe \
    && install -d -o ddpipe /workspace

USER ddpipe
ENV DDPIPE_WORKSPACE=/workspace DO_NOT_TRACK=1 PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false
WORKDIR /workspace
CMD ["ddpipe", "worker", "gpu"]
