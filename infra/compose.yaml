# The whole stack on one machine with NVIDIA GPUs. Set these, then `docker compose -f infra/compose.yaml up`:
#   POSTGRES_PASSWORD   letters and digits only, since it goes into addresses
#   DDPIPE_PASSWORD     for both UIs, with the user name "ddpipe"
#   CORPUS              the folder that the containers see as /corpus
name: ddpipe

x-environment: &environment
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_API_AUTH_STRING: ddpipe:${DDPIPE_PASSWORD:?}
  MLFLOW_TRACKING_URI: http://mlflow:5000
  MLFLOW_TRACKING_USERNAME: ddpipe
  MLFLOW_TRACKING_PASSWORD: ${DDPIPE_PASSWORD:?}
  # Links are followed in a browser, outside the containers.
  PREFECT_UI_URL: http://127.0.0.1:4200
  DDPIPE_MLFLOW_UI_URL: http://127.0.0.1:5000
  DDPIPE_DASK_ADDRESS: tcp://dask-scheduler:8786
  # Passed on only if they are set.
  DDPIPE_STORE:
  DDPIPE_WEBHOOK_URL:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_ENDPOINT_URL:
  AWS_REGION:
  HF_TOKEN:
  DDPIPE_S3_ADDRESSING:

x-ddpipe: &ddpipe
  image: ddpipe:cpu
  pull_policy: never  # the prefect service builds it
  init: true
  restart: unless-stopped
  environment: *environment
  volumes:
    - workspace:/workspace
    - ${CORPUS:?}:/corpus:ro

x-worker: &worker
  <<: *ddpipe
  stop_grace_period: 11m  # the trainer saves first
  depends_on:
    prefect: {condition: service_healthy}
    mlflow: {condition: service_healthy}

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./docker/databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 5s
      retries: 24

  prefect:
    <<: *ddpipe
    build: {context: .., dockerfile: infra/docker/cpu.Dockerfile}
    pull_policy: build
    command: [ddpipe, serve, prefect, --host, 0.0.0.0, --port, "4200"]
    environment:
      <<: *environment
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://postgres:${POSTGRES_PASSWORD:?}@postgres:5432/prefect
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/health').raise_for_status()"]
      interval: 10s
      start_period: 120s

  mlflow:
    <<: *ddpipe
    command: [ddpipe, serve, mlflow, --host, 0.0.0.0, --port, "5000"]
    environment:
      <<: *environment
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://postgres:${POSTGRES_PASSWORD:?}@postgres:5432/mlflow
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:5000/health').raise_for_status()"]
      interval: 10s
      start_period: 120s

  # Dask has no passwords, so none of its ports is published.
  dask-scheduler:
    <<: *ddpipe
    command: [dask, scheduler, --host, dask-scheduler, --port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:0"]

  dask-worker:
    <<: *ddpipe
    command: [dask, worker, "tcp://dask-scheduler:8786", --nworkers, "-1", --nthreads, "1", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
    depends_on: [dask-scheduler]

  cpu-worker:
    <<: *worker
    command: [ddpipe, worker, cpu]

  gpu-worker:
    <<: *worker
    image: ddpipe:cuda
    build: {context: .., dockerfile: infra/docker/cuda.Dockerfile}
    pull_policy: build
    command: [ddpipe, worker, gpu]
    shm_size: 8gb  # NCCL passes data between GPUs through it
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  postgres:
  workspace:
