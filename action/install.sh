#!/usr/bin/env bash
# Installs memleak and the given requirements into the `python` on PATH, without NVIDIA's libraries.
# KEEP names the packages of excluded.txt that are wanted after all.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
excluded=$(mktemp)
trap 'rm -f "$excluded"' EXIT
kept=$(xargs -n 1 <<< "${KEEP:-}")
grep -vxFf <(echo "$kept") "$here/excluded.txt" > "$excluded"

# pip cannot leave out a dependency, and uv can. The two packages of NVIDIA's bring CUDA's headers, in 3 MB.
python -m pip install --quiet 'uv>=0.9.8'
python -m uv pip install --python "$(command -v python)" --excludes "$excluded" \
    'nvidia-cuda-runtime==13.*' 'nvidia-cuda-crt==13.*' "$here/.." "$@"
