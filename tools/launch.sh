#!/usr/bin/env bash
# Usage: launch.sh PROCESSES COMMAND [ARGUMENTS...]
# Runs an fgreg command on several processes: one per GPU over NCCL, or on CPUs over Gloo.
# For several machines, set NNODES, NODE_RANK, MASTER_ADDR and PORT, as for MMPretrain.
set -euo pipefail

if [[ -z ${PORT:-} && ${NNODES:-1} == 1 ]]; then
    # Port 0 selects a free port.
    rendezvous_options=(--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1)
else
    rendezvous_options=(--node-rank="${NODE_RANK:-0}" --master-addr="${MASTER_ADDR:-127.0.0.1}"
        --master-port="${PORT:-29500}")
fi
export MKL_NUM_THREADS=${MKL_NUM_THREADS:-${OMP_NUM_THREADS:-1}}  # or MMEngine warns and sets it
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
exec "${PYTHON:-python}" -m torch.distributed.run --nnodes="${NNODES:-1}" --nproc-per-node="$1" \
    "${rendezvous_options[@]}" -m fgreg_plugin "${@:2}" --launcher pytorch
