#!/usr/bin/env bash
# A first training speed within two minutes, and the GPU benchmark and the CUDA tests within ten. Figures go to
# benchmarks/results/, or to $OUT, as they come.
# With REHEARSE=1 it needs no GPU and has no time limit: the tests use the simulated GPU, and a narrow network is timed
# on the CPU.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
out=${OUT:-benchmarks/results}
mkdir -p "$out"
export PYTHONUNBUFFERED=1

if [[ -d wheels ]]; then # from scripts/gather_wheels.py. What Python already has is not installed again.
    "$python" -m pip install --quiet --no-index --find-links wheels --prefix wheels/installed \
        --no-compile --no-warn-script-location --requirement wheels/requirements.txt
    PYTHONPATH=$(find "$PWD/wheels/installed" -type d -name '*-packages' -prune -printf '%p:')${PYTHONPATH:-$PWD}
    export PYTHONPATH PATH=$PATH:$PWD/wheels/installed/bin
fi

if [[ ${REHEARSE:-} ]]; then
    prefix=$out/rehearsal keys=(model.width=4 engine.device=cpu)
else
    prefix=$out/gpu keys=()
    "$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch sees no GPU.")'
fi

status=0
until_second() { # Runs a command until so long after the start, so each part gets the time that earlier ones left over.
    local limit=$(($1 > SECONDS ? $1 - SECONDS : 1))
    [[ ${REHEARSE:-} ]] && limit=0
    timeout --kill-after=5 "$limit" "${@:2}" || status=$?
}
until_second 120 "$python" -m benchmarks.first_speed "$prefix-first.json" "${keys[@]}"
bench=("$python" -m launchers bench "${keys[@]}")
until_second 280 "${bench[@]}" --shapes cifar --out "$prefix-cifar.json"
tests=("$python" -m pytest tests/gpu -m "cuda and not system" -v -n auto --maxprocesses 8)
until_second 420 "${tests[@]}" > >(tee "$prefix-tests.txt")
until_second 580 "${bench[@]}" --shapes imagenet --max-side 256 --out "$prefix-imagenet.json"
echo "The figures are in $prefix-*"
exit $status
