#!/usr/bin/env bash
# Builds an image, trains one seed twice with run.deterministic=true, and compares the weights bit for bit.
set -euo pipefail

if [[ ${1:-} != cpu && ${1:-} != cuda ]]; then
  echo "usage: docker/repeat.sh cpu|cuda [key=value ...]" >&2
  exit 2
fi
kind=$1
shift
cd "$(dirname "$0")/.."

engine=${CONTAINER_ENGINE:-docker} # or podman
image=pepo-rl:$kind
"$engine" build --build-arg TORCH_INDEX --file "docker/$kind.Dockerfile" --tag "$image" .
flags=(--rm --init --env HF_TOKEN --volume pepo-rl_cache:/home/pepo/.cache)
if [[ $kind == cuda ]]; then
  flags+=(--shm-size 16g --gpus all --ulimit memlock=-1)
else
  flags+=(--shm-size 4g)
fi

# In a fresh container. Only the checksums reach standard output.
inside='
  set -e
  pepo train "$@" run.deterministic=true run.dir=runs/repeat advantage.cache_dir=runs/first-pass >&2
  if ! grep -q "\"updates\": [1-9]" runs/repeat/metrics.jsonl; then
    echo "No update was applied, so equal weights would prove nothing; raise run.steps." >&2
    exit 1
  fi
  cd runs/repeat/model
  sha256sum ./*.safetensors'
first=$("$engine" run "${flags[@]}" "$image" sh -c "$inside" sh run.steps=3 data.eval=null "$@")
second=$("$engine" run "${flags[@]}" "$image" sh -c "$inside" sh run.steps=3 data.eval=null "$@")

printf 'First run:\n%s\nSecond run:\n%s\n' "$first" "$second"
if [[ -z $first || $first != "$second" ]]; then
  echo "The weights differ."
  exit 1
fi
echo "The weights are identical."
