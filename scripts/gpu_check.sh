#!/usr/bin/env bash
# Builds for this machine's GPU, then runs the CUDA tests, compute-sanitizer and the benchmarks.
#
#   scripts/gpu_check.sh [build] [huge] [tests] [steps] [kernels] [engines] [sanitizers] [images]
#
# With no argument it does all of these, in order. Tests, steps and kernels run at once, but a
# benchmark waits to have the machine to itself while it times. A failure stops nothing else.
# ONLY selects among the benchmarks, as pytest's -k does.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
logs=${LOGS:-outputs/gpu-check}
parts=" ${*:-build huge tests steps kernels engines sanitizers images} "
mkdir -p "$logs"
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1
export METAOPT_GPU_LOCK=$logs/lock

wants() { [[ $parts == *" $1 "* ]]; }

capability='import torch; print("%d%d" % torch.cuda.get_device_capability())'
CUDAARCHS=$("$python" -c "$capability") || { echo "gpu-check needs a GPU and a CUDA torch"; exit 1; }
export CUDAARCHS
if wants build; then
  "$python" setup.py --quiet build_ext --inplace >"$logs/build.log" 2>&1 || { tail -n 40 "$logs/build.log"; exit 1; }
fi

# start NAME COMMAND...
jobs=()
start() {
  local log=$logs/${1//[^[:alnum:]]/_}.log name=$1
  shift
  if "$@" >"$log" 2>&1; then
    echo "$name: $(sed -En 's/^=+ (.*) in [0-9].*/\1/p' "$log" | tail -n 1) after $SECONDS s"
  else
    echo "$name: FAILED; see $log"
    false
  fi &
  jobs+=($!)
}

status=0
finish() {
  for job in "${jobs[@]}"; do wait "$job" || status=1; done
  jobs=()
}

# A log names each test as it ends, so that a run which is cut short still says what failed.
pytest=("$python" -m pytest -v -rfEs -p no:cacheprovider --tb=short)
if wants huge; then
  start huge env METAOPT_HUGE=1 "${pytest[@]}" -p no:benchmark -m cuda tests/ops/test_huge_tensors.py
  finish # it needs half of the card's memory
fi
if wants tests; then
  start tests flock --shared "$METAOPT_GPU_LOCK" "${pytest[@]}" -p no:benchmark -n 8 \
    --dist worksteal --side-stream --continue-on-collection-errors -m cuda tests
fi

# measure JSON OPTIONS...
# Earlier results stay unless there are new ones. Status 5 means that ONLY left nothing to run.
measure() {
  "${pytest[@]}" -W ignore --benchmark-quiet --benchmark-json "$1.draft" "${@:2}"
  local result=$?
  if [ -s "$1.draft" ]; then mv "$1.draft" "$1"; else rm -f "$1.draft"; fi
  [ $result = 0 ] || [ $result = 5 ]
}

# benchmark FILE NAME KEYWORDS
benchmark() {
  start "$1 $2" measure "$logs/$1-$2.json" -k "$3 and (${ONLY:-test_})" "bench/gpu/test_$1.py"
}
methods=(Reptile MAML MUSML)
if wants steps; then
  for method in "${methods[@]}"; do
    for workload in sine head wide sine4096; do
      benchmark steps "$method-$workload" "$method-$workload-"
    done
  done
fi
if wants kernels; then
  for file in updates layers; do benchmark "$file" all test_; done
fi
finish

if wants engines; then
  for method in "${methods[@]}"; do benchmark engines "$method" "$method"; done
  finish
fi

if wants sanitizers; then
  # Without torch's caching allocator, every tensor is an allocation that the sanitizer can bound.
  mapfile -t files < <(grep -rl --include='*.py' 'mark\.sanitize' tests)
  for tool in memcheck racecheck initcheck; do
    only=(--kernel-name kns=metaopt) options=()
    # initcheck must see torch's kernels write, and cuDNN's reads would fill its report.
    [ "$tool" = initcheck ] && only=() options=(--no-cudnn)
    start "$tool" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
      compute-sanitizer --tool "$tool" --target-processes all --error-exitcode 1 "${only[@]}" \
      "${pytest[@]}" -p no:benchmark -n 4 -m "cuda and sanitize" "${options[@]}" "${files[@]}"
  done
  finish
fi

# One method at a time, because its alternatives take up to 50 GB.
if wants images; then
  for method in "${methods[@]}"; do
    for workload in omniglot mini; do benchmark steps "$method-$workload" "$method-$workload-"; done
    finish
  done
fi

if compgen -G "$logs/*.json" >/dev/null; then "$python" -m bench.gpu.report "$logs"/*.json || status=1; fi
exit $status
