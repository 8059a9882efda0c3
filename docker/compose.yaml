# Two CPU replicas behind vllm-router:  docker compose -f docker/compose.yaml up --build
name: freetoken

x-replica: &replica
  build: &build
    context: ..
    dockerfile: docker/Dockerfile
    target: cpu
    args: [PIP_EXTRA_INDEX_URL]
  environment:
    FREETOKEN_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    # The playground needs these: the router forwards its Origin header but replaces Host, so it looks cross-origin.
    FREETOKEN_ALLOWED_ORIGINS: http://127.0.0.1:8000,http://localhost:8000
    HF_TOKEN:
  cpus: ${CPUS:-1} # also the thread count; the replicas' total should not exceed the number of cores
  volumes: [models:/cache]
  restart: unless-stopped

services:
  replica-a: *replica
  replica-b: *replica

  router:
    build: {<<: *build, target: router}
    command: [--worker-urls, "http://replica-a:8000", "http://replica-b:8000"]
    depends_on:
      replica-a: {condition: service_healthy}
      replica-b: {condition: service_healthy}
    ports: ["127.0.0.1:8000:8000"] # loopback only: the router needs no key, even to add and remove replicas
    restart: unless-stopped

volumes:
  models:
