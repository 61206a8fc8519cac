#!/usr/bin/env bash
# The CUDA tests and the GPU benchmark. Figures go to benchmarks/results/, or to $OUT.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
out=${OUT:-benchmarks/results}

"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch sees no GPU.")'
status=0
timeout 240 "$python" -m pytest -m cuda -q | tee "$out/gpu-tests.txt" || status=$?
# One shape at a time, so that the first figures are kept if the second runs out of time.
timeout 150 "$python" -m launchers bench --json --shapes cifar > "$out/gpu-cifar.json" || status=$?
timeout 200 "$python" -m launchers bench --json --shapes imagenet --max-side 256 > "$out/gpu-imagenet.json" || status=$?
echo "The figures are in $out/gpu-*"
exit $status
