#!/usr/bin/env bash
# A Dask scheduler and workers as local processes, on loopback, until this script is stopped.
#   infra/local-cluster.sh [WORKERS [MEMORY [PORT]]]
#   lknn predict ... --scheduler tcp://127.0.0.1:8786
set -euo pipefail
workers=${1:-2} memory=${2:-4GB} port=${3:-8786}
export DASK_CONFIG="${DASK_CONFIG:-$(dirname "$0")/dask.yaml}"
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

dask scheduler --host 127.0.0.1 --port "$port" --dashboard-address 127.0.0.1:0 &
for _ in $(seq "$workers"); do
    dask worker "tcp://127.0.0.1:$port" --host 127.0.0.1 --dashboard-address 127.0.0.1:0 \
        --nthreads 1 --memory-limit "$memory" &
done
wait
