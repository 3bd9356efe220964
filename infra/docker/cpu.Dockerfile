# For the servers, Dask and the "cpu" worker. From the repository's root:
#   docker build -f infra/docker/cpu.Dockerfile -t ddpipe:cpu .
FROM python:3.11-slim-bookworm

# Set this to PyTorch's index of CPU builds to leave out several GB of CUDA libraries.
ARG TORCH_INDEX=""
ENV PIP_NO_CACHE_DIR=1
# The constraints apply only to the build. They would force a later `pip install transformers` to a very old release.
ARG PIP_CONSTRAINT=/opt/ddpipe/infra/constraints.txt
WORKDIR /opt/ddpipe
COPY infra/constraints.txt infra/
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch

COPY pyproject.toml README.md LICENSE ./
COPY dashboards dashboards
COPY flows flows
COPY ddpipe ddpipe
# psycopg2 is MLflow's driver for PostgreSQL; Prefect brings its own.
RUN pip install '.[iclm,s3]' "psycopg2-binary==2.9.*" \
    && useradd --create-home --uid 10001 ddpipe \
    && install -d -o ddpipe /workspace

USER ddpipe
ENV DDPIPE_WORKSPACE=/workspace DO_NOT_TRACK=1 PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false
WORKDIR /workspace
CMD ["ddpipe", "worker", "cpu"]
