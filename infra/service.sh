#!/usr/bin/env bash
# Runs one service. compose.yaml, kubernetes.yaml and local.sh all start theirs through this.
#   service.sh prefect-server | prefect-worker | scheduler | worker | gpu-worker [ARGUMENT...]
set -euo pipefail

# For a Service named lknn-scheduler, Kubernetes sets LKNN_SCHEDULER_PORT to tcp://ADDRESS:PORT.
for name in LKNN_SCHEDULER_PORT LKNN_DASHBOARD_PORT LKNN_PREFECT_PORT; do
    [[ ${!name:-} != *://* ]] || unset "$name"
done

host=${LKNN_HOST:-127.0.0.1} # to listen on
protocol=tcp
if [[ -n ${LKNN_TLS_KEY:-} ]]; then # one file, with a key and its self-signed certificate
    protocol=tls
    for role in CA_FILE SCHEDULER__CERT WORKER__CERT; do
        export "DASK_DISTRIBUTED__COMM__TLS__$role=$LKNN_TLS_KEY"
    done
fi
: "${DASK_SCHEDULER_ADDRESS:=$protocol://127.0.0.1:${LKNN_SCHEDULER_PORT:-8786}}"
export DASK_CONFIG=${DASK_CONFIG:-$(dirname "$(realpath "$0")")/dask.yaml}
export DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false
export PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false
export PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS=false

service=$1
shift
# A worker must announce an address that others can reach, so on all interfaces it picks its own.
worker=(dask worker "$DASK_SCHEDULER_ADDRESS" --no-dashboard --dashboard-address 127.0.0.1:0)
[[ $host == 0.0.0.0 ]] || worker+=(--host "$host")
[[ $protocol == tcp ]] || worker+=(--protocol tls)
scheduler=(dask scheduler --host "$host" --port "${LKNN_SCHEDULER_PORT:-8786}")
[[ $protocol == tcp ]] || scheduler+=(--protocol tls)
if [[ ${LKNN_DASHBOARD_PORT:-} == none ]]; then
    # Dask opens a port for HTTP all the same, but with these it serves nothing there.
    export DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES='[]' DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'
    scheduler+=(--no-dashboard --dashboard-address 127.0.0.1:0)
else
    scheduler+=(--dashboard-address "$host:${LKNN_DASHBOARD_PORT:-8787}")
fi

case $service in
prefect-server)
    : "${PREFECT_SERVER_API_AUTH_STRING:?set it to user:password, or anyone could run flows here}"
    # By default it copies its UI into site-packages, where the image's user may not write.
    export PREFECT_UI_STATIC_DIRECTORY=${PREFECT_UI_STATIC_DIRECTORY:-${PREFECT_HOME:-$HOME/.prefect}/ui}
    # By default any web page that a user opens could call the server.
    export PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS=http://127.0.0.1:${LKNN_PREFECT_PORT:-4200}
    export PREFECT_UI_API_URL=/api
    # Leases kept in memory die with the server, and a run's slot would stay taken for ever.
    export PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE=prefect.server.concurrency.lease_storage.filesystem
    exec prefect server start --host "$host" --port "${LKNN_PREFECT_PORT:-4200}" "$@"
    ;;
prefect-worker)
    # It stops by interrupting itself, which a shell's background jobs are set to ignore.
    exec python3 -c 'import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execvp("prefect", sys.argv[1:])' \
        prefect worker start --pool lknn --type process --install-policy never "$@"
    ;;
scheduler)
    exec "${scheduler[@]}" "$@"
    ;;
worker)
    exec "${worker[@]}" --nthreads "${LKNN_THREADS:-1}" --memory-limit "${LKNN_MEMORY:-4GB}" "$@"
    ;;
gpu-worker)
    exec "${worker[@]}" --nthreads 4 --memory-limit "${LKNN_GPU_MEMORY:-16GB}" \
        --resources GPU=1 "$@"
    ;;
*)
    echo "service.sh: there is no service named '$service'." >&2
    exit 2
    ;;
esac
