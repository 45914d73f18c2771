#!/usr/bin/env bash
# Trains on a Slurm cluster, with the arguments and variables of MMPretrain's script:
# GPUS (in all), GPUS_PER_NODE, CPUS_PER_TASK (for each GPU), SRUN_ARGS and PORT.
# A job that Slurm has requeued resumes. The nodes need no shared work directory.
set -euo pipefail
usage='usage: slurm_train.sh PARTITION JOB_NAME CONFIG WORK_DIR [OPTIONS...]'
gpu_count=${GPUS:-8}
gpus_per_node=${GPUS_PER_NODE:-$((gpu_count < 8 ? gpu_count : 8))}
if ((gpu_count % gpus_per_node)); then
    echo "GPUS=$gpu_count must be a multiple of GPUS_PER_NODE=$gpus_per_node." >&2
    exit 2
fi
node_count=$((gpu_count / gpus_per_node))

# shellcheck disable=SC2016  # expanded on each node
start_node='
    hosts=($(scontrol show hostnames "$SLURM_STEP_NODELIST"))
    export NNODES=${#hosts[@]} NODE_RANK=$SLURM_NODEID MASTER_ADDR=${hosts[0]}
    export PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}
    if ((${SLURM_RESTART_COUNT:-0})); then set -- "$@" --resume; fi
    exec bash "$@"'
# shellcheck disable=SC2086  # SRUN_ARGS holds several words
exec srun --partition="${1:?$usage}" --job-name="${2:?$usage}" --nodes="$node_count" \
    --ntasks="$node_count" --ntasks-per-node=1 --gres="gpu:$gpus_per_node" \
    --cpus-per-task=$((${CPUS_PER_TASK:-5} * gpus_per_node)) --kill-on-bad-exit=1 ${SRUN_ARGS:-} \
    bash -c "$start_node" slurm_train.sh "$(cd "$(dirname "$0")" && pwd)/launch.sh" \
    "$gpus_per_node" train "${3:?$usage}" --work-dir "${4:?$usage}" "${@:5}"
