#!/usr/bin/env bash
# `make container`: builds the CPU image, serves a model from it, and prints a chat reply.
# It needs root, buildah, debootstrap, curl and jq, but no Docker engine and no image registry.
set -euo pipefail
cd "$(dirname "$0")/.."

model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
for tool in buildah debootstrap curl jq pgrep; do
  command -v $tool >/dev/null || { echo "$tool is missing" >&2; exit 1; }
done
((EUID == 0)) || { echo "debootstrap needs root" >&2; exit 1; }
export STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker # OCI's format has no HEALTHCHECK

work=$(mktemp -d)
container=
buildah_pid=

# Like a container engine, send SIGTERM only to the server, which is a descendant of buildah's own processes.
stop() {
  local process=$buildah_pid
  until [[ $(ps -o comm= -p "$process") == freetoken ]]; do
    process=$(pgrep --oldest --parent "$process") || return
  done
  kill "$process"
  wait "$buildah_pid"
  buildah_pid=
}

clean_up() {
  [[ -z $buildah_pid ]] || stop || true
  [[ -z $container ]] || buildah rm "$container" >/dev/null
  rm -rf "$work"
}
trap clean_up EXIT

base=localhost/freetoken-base
if ! buildah inspect --type image $base &>/dev/null; then
  debootstrap --variant=minbase bookworm "$work/root"
  container=$(buildah from scratch)
  buildah add "$container" "$work/root" /
  buildah commit --rm "$container" $base
  container=
fi

# Pass the host's pip and Hugging Face settings into the container, so that any mirror or proxy applies there too.
build_flags=()
run_flags=()
for name in PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_CERT; do
  value=${!name:-}
  if [[ -e $value ]]; then
    build_flags+=(--volume "$(realpath "$value"):/run/$name:ro" --build-arg "$name=/run/$name")
  elif [[ $value ]]; then
    build_flags+=(--build-arg "$name=$value")
  fi
done
for name in HF_ENDPOINT "${!HF_HUB_@}"; do
  [[ -z ${!name:-} || $name == HF_HUB_CACHE ]] || run_flags+=(--env "$name=${!name}")
done
[[ -z ${SSL_CERT_FILE:-} ]] || run_flags+=(--volume "$SSL_CERT_FILE:/run/ca.crt:ro" --env SSL_CERT_FILE=/run/ca.crt)

buildah build --file docker/Dockerfile --target cpu --tag freetoken --build-arg BASE=$base "${build_flags[@]}" .

# `buildah run` keeps the image's user and environment, but ignores its entrypoint and health check.
image_config() { buildah inspect --type image freetoken | jq -r ".Docker.config.$1[]"; }
mapfile -t entrypoint < <(image_config Entrypoint)
mapfile -t healthcheck < <(image_config 'Healthcheck.Test[1:]')
port=${PORT:-8000}
container=$(buildah from --pull-never freetoken)
in_container=(buildah run --env FREETOKEN_HOST=127.0.0.1 --env "FREETOKEN_PORT=$port" "${run_flags[@]}" "$container" --)
if "${in_container[@]}" "${healthcheck[@]}" 2>/dev/null; then
  echo "another server has port $port: set PORT" >&2
  exit 1
fi
"${in_container[@]}" "${entrypoint[@]}" "$model" &
buildah_pid=$!
until "${in_container[@]}" "${healthcheck[@]}" 2>/dev/null; do
  kill -0 "$buildah_pid"
  sleep 2
done

reply=$(curl --silent --show-error --fail-with-body "http://127.0.0.1:$port/v1/chat/completions" \
  --data '{"messages": [{"role": "user", "content": "Name three rivers."}], "temperature": 0, "max_tokens": 48}')
stop
jq --raw-output --exit-status '.choices[0].message.content' <<<"$reply"
