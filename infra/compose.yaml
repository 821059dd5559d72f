# Prefect on PostgreSQL and a Dask cluster, sharing the volume at /data. See docs/deployment.md.
#   POSTGRES_PASSWORD=... PREFECT_AUTH=user:password docker compose --file infra/compose.yaml up
# Add `--profile gpu` for a GPU worker.
name: lknn

# No image is named, since services that are built at once would race for the one tag. Each gets a
# tag of its own, on the same layers.
x-lknn: &lknn
  build: { context: .., dockerfile: infra/Dockerfile, target: cpu, args: [TORCH_INDEX] }
  entrypoint: [/opt/lknn/service.sh]
  init: true
  restart: unless-stopped
  volumes: [data:/data]
  environment:
    LKNN_HOST: 0.0.0.0
    LKNN_THREADS:
    LKNN_MEMORY:
    LKNN_GPU_MEMORY:
    DASK_SCHEDULER_ADDRESS: tcp://scheduler:8786

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it, in letters and digits}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 3s
      retries: 40

  prefect-server:
    <<: *lknn
    command: [prefect-server]
    environment:
      LKNN_HOST: 0.0.0.0
      PREFECT_HOME: /data/.prefect
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_AUTH:?set it to user:password}
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD:?}@postgres/prefect
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: { condition: service_healthy }
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/health').raise_for_status()"]
      interval: 5s
      retries: 40

  prefect-worker:
    <<: *lknn
    command: [prefect-worker]
    environment:
      PREFECT_API_URL: http://prefect-server:4200/api
      PREFECT_API_AUTH_STRING: ${PREFECT_AUTH:?}
    volumes: [data:/data, ../prefect.yaml:/opt/lknn/prefect.yaml:ro]
    depends_on:
      prefect-server: { condition: service_healthy }

  # Whoever reaches a scheduler can run code on its workers, so only its dashboard is published.
  scheduler:
    <<: *lknn
    command: [scheduler]
    ports: ["127.0.0.1:8787:8787"]

  worker:
    <<: *lknn
    command: [worker]
    depends_on: [scheduler]
    deploy:
      replicas: ${LKNN_WORKERS:-2}

  gpu-worker:
    <<: *lknn
    profiles: [gpu]
    build: { context: .., dockerfile: infra/Dockerfile, target: cuda }
    command: [gpu-worker]
    depends_on: [scheduler]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

volumes:
  data:
  postgres:
