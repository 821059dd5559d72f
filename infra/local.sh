#!/usr/bin/env bash
# The services of compose.yaml as local processes on loopback, until this script is stopped.
#   infra/local.sh [SERVICE...]
# Prefect keeps its state in SQLite, unless PREFECT_SERVER_DATABASE_CONNECTION_URL names PostgreSQL.
set -euo pipefail
(($#)) || set -- prefect-server prefect-worker scheduler worker worker
export LKNN_HOST=127.0.0.1 PREFECT_API_URL=http://127.0.0.1:${LKNN_PREFECT_PORT:-4200}/api

# Last first: a Prefect worker whose server has gone keeps trying to say goodbye.
stop() {
    for process in $started; do
        if kill "$process" 2>/dev/null; then wait "$process" || true; fi
    done
}
started=
trap stop EXIT

for service in "$@"; do
    if [[ $service == prefect-worker ]]; then
        curl --silent --fail --noproxy '*' --retry 180 --retry-delay 1 --retry-connrefused \
            --output /dev/null "$PREFECT_API_URL/health"
    fi
    "$(dirname "$0")/service.sh" "$service" &
    started="$! $started"
done
wait
