#!/usr/bin/env bash
# Builds for this machine's GPU, then runs the CUDA tests, compute-sanitizer and the benchmarks.
# Each part has a time limit, and a failed test does not stop the rest.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
logs=${LOGS:-outputs/gpu-check}
mkdir -p "$logs"
export PYTHONPATH=$PWD PYTHONUNBUFFERED=1

capability='import torch; print("%d%d" % torch.cuda.get_device_capability())'
CUDAARCHS=$("$python" -c "$capability") || { echo "gpu-check needs a GPU and a CUDA torch"; exit 1; }
export CUDAARCHS
timeout 180 "$python" setup.py --quiet build_ext --inplace >"$logs/build.log" 2>&1 || { tail -n 40 "$logs/build.log"; exit 1; }

# check NAME SECONDS COMMAND...
check() {
  local name=$1 seconds=$2
  shift 2
  if timeout "$seconds" "$@" >"$logs/$name.log" 2>&1; then
    echo "$name: passed"
  else
    echo "$name: FAILED with status $? (124 is a time-out); see $logs/$name.log"
    tail -n 25 "$logs/$name.log"
    return 1
  fi
}

# A file whose optional package is missing is reported, and the others still run.
pytest=("$python" -m pytest -q -p no:cacheprovider --continue-on-collection-errors)
jobs=()
check tests 170 "${pytest[@]}" -m cuda tests &
jobs+=($!)
# Without torch's caching allocator, every tensor is an allocation that the sanitizer can bound.
for tool in memcheck racecheck initcheck; do
  check "$tool" 170 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
    compute-sanitizer --tool "$tool" --error-exitcode 1 \
    $([ "$tool" = initcheck ] || echo --kernel-name kns=metaopt) \
    "${pytest[@]}" -m "cuda and sanitize" tests &
  jobs+=($!)
done
# Meanwhile, the compiled alternatives fill torch's cache, which keeps the timed run short.
benchmark=("${pytest[@]}" --device cuda -W ignore --benchmark-quiet)
for workload in sine head deep classifier binary wide test_learners test_storm; do
  timeout 170 "${benchmark[@]}" bench --benchmark-disable -k "compiled and $workload" &>/dev/null &
done
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
wait

# One at a time, so that a time-out costs only its own table.
for entry in vr_reptile:70 maml:50 learners:40 storm:30 cca:60 prox:20 musml:30 prompter:20 weighting:30; do
  name=${entry%:*}
  check "bench_$name" "${entry#*:}" "${benchmark[@]}" "bench/test_$name.py" || status=1
  sed -n '/^[-=].*\(quartile\|benchmark\)/,$p' "$logs/bench_$name.log"
done
exit $status
