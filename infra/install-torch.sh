#!/usr/bin/env bash
# Installs torch's build for CPUs, to spare the gigabytes of CUDA that the default build brings.
#   install-torch.sh PYTHON
# If that build cannot be had this does nothing, and installing lknn then brings the default one.
set -euo pipefail

[[ $(uname) == Linux ]] || exit 0 # elsewhere the default build has no CUDA
wanted=$(grep '^torch==' "$(dirname "$0")/../constraints.txt")+cpu
install=("$1" -m pip install --no-deps "$wanted")
index=${TORCH_INDEX:-https://download.pytorch.org/whl/cpu}

# pip's own sources come first, for those who work behind a mirror.
if "${install[@]}" --dry-run --quiet 2>/dev/null; then
    "${install[@]}"
elif ! "${install[@]}" --index-url "$index" --retries 1 --timeout 15; then
    echo "$index did not give $wanted, so torch's default build will be used: about 3 GB." >&2
fi
