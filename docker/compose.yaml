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
    # For the playground. The router passes a page's Origin on, but replaces its Host.
    FREETOKEN_ALLOWED_ORIGINS: http://127.0.0.1:8000,http://localhost:8000
    HF_TOKEN:
  cpus: ${CPUS:-1} # each takes as many threads; together they should not have more than there are cores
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
    ports: ["127.0.0.1:8000:8000"] # it asks for no key, even to add and remove replicas
    restart: unless-stopped

volumes:
  models:
