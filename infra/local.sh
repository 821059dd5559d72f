#!/usr/bin/env bash
# The services of compose.yaml as local processes on loopback, until this script is stopped.
#   infra/local.sh [SERVICE...]
# Prefect keeps its state in SQLite, unless PREFECT_SERVER_DATABASE_CONNECTION_URL names PostgreSQL.
set -euo pipefail
(($#)) || set -- prefect-server prefect-worker scheduler worker worker
export LKNN_HOST=127.0.0.1 PREFECT_API_URL=http://127.0.0.1:${LKNN_PREFECT_PORT:-4200}/api

# Every user of the machine can reach loopback, so each service admits only those with a secret.
secret() { python3 -c "from lknn.credentials import *; print($1)"; }

if [[ $* == *prefect* ]]; then
    password=${PREFECT_SERVER_API_AUTH_STRING:-${PREFECT_API_AUTH_STRING:-}}
    if [[ -z $password ]]; then
        password=$(secret 'stored_password()')
        echo "Prefect's password is in $(secret 'password_file()')"
    fi
    export PREFECT_SERVER_API_AUTH_STRING=$password PREFECT_API_AUTH_STRING=$password
fi

port=${LKNN_SCHEDULER_PORT:-8786} own_key=
if [[ $* == *scheduler* ]]; then
    key=$(secret "scheduler_key_file($port)")
    # A key that is there already may be that of a scheduler which is running, and must stay.
    [[ -e $key ]] || own_key=$key
    secret "stored_scheduler_key($port)" >/dev/null
    echo "The Dask scheduler's TLS key and certificate are in $key"
    export LKNN_TLS_KEY=$key
    unset DASK_SCHEDULER_ADDRESS
elif [[ -z ${DASK_SCHEDULER_ADDRESS:-} ]]; then # workers may join another run's scheduler
    key=$(secret "scheduler_key_file($port)")
    [[ ! -e $key ]] || export LKNN_TLS_KEY=$key
fi
# Dask's dashboard cannot ask for a password, so it is served only on request.
export LKNN_DASHBOARD_PORT=${LKNN_DASHBOARD_PORT:-none}

# Last first: a Prefect worker whose server has gone keeps trying to say goodbye.
stop() {
    for process in $started; do
        if kill "$process" 2>/dev/null; then wait "$process" || true; fi
    done
    [[ -z $own_key ]] || rm -f "$own_key"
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
