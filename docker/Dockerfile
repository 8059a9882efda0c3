# From the repository's root:  docker build -f docker/Dockerfile --target cpu -t freetoken .
# The targets are cpu (the default), cuda and router. See docs/deployment.md.

# The base image needs apt, and its python3 package must be 3.11 or newer.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /cache --no-create-home freetoken \
    && install -d -o 10001 -g 0 -m 775 /cache
ENV PATH=/opt/venv/bin:$PATH
EXPOSE 8000


FROM base AS tools
RUN apt-get update && apt-get install -y --no-install-recommends g++ make python3-dev python3-venv
COPY constraints.txt /src/
ENV PIP_NO_CACHE_DIR=1
# pip's own settings, for a mirror, or for an index that has torch without CUDA.
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_CERT
ENV PIP_INDEX_URL=$PIP_INDEX_URL PIP_EXTRA_INDEX_URL=$PIP_EXTRA_INDEX_URL PIP_FIND_LINKS=$PIP_FIND_LINKS PIP_CERT=$PIP_CERT
RUN python3 -m venv /opt/venv

FROM tools AS router-packages
RUN pip install --constraint /src/constraints.txt vllm-router

FROM tools AS packages
# torch has a layer of its own, which stays cached when the source changes.
RUN pip install --constraint /src/constraints.txt torch
COPY README.md pyproject.toml /src/
COPY python /src/python
RUN pip install --constraint /src/constraints.txt /src


FROM base AS router
COPY --from=router-packages /opt/venv /opt/venv
USER 10001
HEALTHCHECK --interval=10s --start-period=10m CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readiness'); exit(c.getresponse().status != 200)"]
# The router tries a request five times, always on the replica that has its prefix, until that replica's circuit breaker
# opens. The default threshold is ten failures, so it is lowered to let a retry reach another replica.
ENTRYPOINT ["vllm-router", "--host=0.0.0.0", "--port=8000", "--policy=cache_aware", \
    "--cb-failure-threshold=3", "--cb-timeout-duration-secs=15", \
    "--health-check-interval-secs=5", "--worker-startup-check-interval=1"]


FROM base AS server
COPY --from=packages /opt/venv /opt/venv
# Models and compiled GPU kernels are both kept under the home folder.
ENV HOME=/cache FREETOKEN_HOST=0.0.0.0 FREETOKEN_PORT=8000
VOLUME /cache
HEALTHCHECK --interval=10s --start-period=10m CMD ["python", "-c", \
    "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', os.environ['FREETOKEN_PORT']); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["freetoken", "serve"]

FROM server AS cuda
# torch brings CUDA and Triton, and the container runtime brings the driver. Triton needs a C compiler at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/* \
    && python -c "import torch, triton; assert torch.version.cuda, 'this torch was built without CUDA'"
ENV FREETOKEN_DEVICE=cuda NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

FROM server AS cpu
ENV FREETOKEN_DEVICE=cpu
USER 10001
