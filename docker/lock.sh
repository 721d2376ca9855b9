#!/usr/bin/env bash
# Rewrites the images' lock files from pyproject.toml. It needs uv; arguments, such as --upgrade, go to it.
set -euo pipefail
cd "$(dirname "$0")/.."

# Built for one device, so they come from PyTorch's CPU index or from vLLM's image.
device_builds='^(torch|triton|vllm|flashinfer|nvidia-|cuda-|nccl|tilelang|tokenspeed|apache-tvm|[a-z]+-kernels)'

lock() {
  local image=$1 resolved
  shift
  resolved=$(mktemp)
  [[ ! -f docker/$image.lock ]] || cp "docker/$image.lock" "$resolved" # uv keeps the versions it finds there
  # `ray job submit` needs Ray's default extra.
  printf 'ray[default]\ntorch==2.13.0\n' | uv pip compile pyproject.toml - --extra tensorboard --extra wandb \
    --generate-hashes --no-header --no-annotate --quiet --output-file "$resolved" "$@"
  {
    echo "# Written by docker/lock.sh."
    awk -v skip="$device_builds" '/^[^ ]/ { keep = $0 !~ skip } keep' "$resolved"
  } >"docker/$image.lock"
  rm "$resolved"
}

lock cpu --python-version 3.11 --python-platform x86_64-manylinux_2_36 "$@"
lock cuda --python-version 3.12 --python-platform x86_64-manylinux_2_35 --extra vllm "$@"
