#!/usr/bin/env bash
# Run the main job on the newest releases of vLLM, vllm-ascend and SGLang: one engine computes a
# prompt, and a second loads it. Each is installed into a folder of its own under DIR.
#
# usage: test-latest.sh DIR
set -euo pipefail
cache=$(realpath -m "${1:?usage: $0 DIR}")
cd "$(dirname "$0")/.."

newest() { "${PYTHON:-python3}" -m pip index versions "$@" | sed -n '1s/.*(\(.*\))/\1/p'; }

# main_job FOLDER PYTEST_ARGUMENTS...
main_job() {
  local python=$1/venv/bin/python
  "$python" -m pip install -q --no-compile -e . $(grep -E '^(pytest|redis)' requirements-dev.txt) &&
    scripts/only-loopback.sh "$python" -m pytest "${@:2}"
}

vllm=$(newest vllm) ascend=$(newest --pre vllm-ascend) sglang=$(newest sglang)
failed=()

scripts/build-vllm-cpu.sh "$vllm" "$cache/vllm-$vllm" &&
  main_job "$cache/vllm-$vllm" tests/e2e/scenarios -k main_job || failed+=("vLLM $vllm")

# A release of vllm-ascend has the number of the vLLM that it is for, and then a suffix of its own.
its_vllm=$(grep -oE '^[0-9]+\.[0-9]+\.[0-9]+' <<< "$ascend")
scripts/install-vllm-ascend-cpu.sh "$ascend" "$cache/vllm-ascend-$ascend" "$its_vllm" &&
  main_job "$cache/vllm-ascend-$ascend" tests/e2e/scenarios -k main_job ||
  failed+=("vllm-ascend $ascend")

scripts/install-sglang-cpu.sh "$sglang" "$cache/sglang-$sglang" &&
  main_job "$cache/sglang-$sglang" tests/e2e/sglang \
    -k "each_hits_what_the_other_computed or has_every_ability" || failed+=("SGLang $sglang")

echo "Tried vLLM $vllm, vllm-ascend $ascend and SGLang $sglang. Failed: ${failed[*]:-none}"
[ "${#failed[@]}" = 0 ]
