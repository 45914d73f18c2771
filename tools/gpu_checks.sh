#!/usr/bin/env bash
# Usage: gpu_checks.sh [FASHION_MNIST_DIR [CUB_DIR]]
# Runs everything that needs a GPU, in the current environment. Without data, only the tests.
# CHECKS selects among: tests, speed (training), attacks (their speed), accuracy (two full runs).
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
"$python" -c 'import torch; print(torch.cuda.get_device_name())'

run_tests() {
    "$python" -m pytest --numprocesses=4
}

run_speed() {
    # The variable lets the benchmark fork its runs, which saves their imports.
    PYTORCH_NVML_BASED_CUDA_CHECK=1 "$python" tools/benchmark.py train --compile \
        --fmnist "$1" ${2:+--cub "$2"}
}

run_attacks() {
    "$python" tools/benchmark.py attacks --fmnist "$1"
    "$python" tools/benchmark.py adversarial plain_r18_fmnist --data-root "$1" --images 20000
}

run_accuracy() {
    local -A published=([acad_r18_fmnist]=94.32 [plain_r18_fmnist]=94.05) pids
    mkdir -p work_dirs/gpu_checks
    for config in "${!published[@]}"; do
        "$python" tools/train.py "$config" --data-root "$1" --cfg-options fast.cuda_graph=True \
            --work-dir "work_dirs/gpu_checks/$config" >"work_dirs/gpu_checks/$config.log" &
        pids[$config]=$!
    done
    for config in "${!published[@]}"; do
        wait "${pids[$config]}"
        echo "$config (published: ${published[$config]})"
        grep 'accuracy/top1' "work_dirs/gpu_checks/$config.log" | tail -n 1
    done
}

set +e # a failed check does not stop the later ones
failed_checks=
for check in ${CHECKS:-tests ${1:+speed attacks accuracy}}; do
    (set -e; "run_$check" "$@")
    (($? == 0)) || failed_checks+=" $check"
done
echo "Failed checks:${failed_checks:- none}"
[[ -z $failed_checks ]]
