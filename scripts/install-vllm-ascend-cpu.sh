#!/usr/bin/env bash
# Install a release of vllm-ascend and its vLLM, both unchanged, in a virtual environment of their
# own: DIR/venv. tests/support/npu_on_cpu stands in for torch-npu and CANN.
#
# usage: install-vllm-ascend-cpu.sh 0.23.0|0.35.0rc1 DIR
#        install-vllm-ascend-cpu.sh VERSION DIR VLLM_VERSION
#
# Repeats only the steps whose inputs have changed. Needs glibc 2.34, Python 3.11 and g++ 12.
set -euo pipefail

usage="usage: $0 VERSION DIR [VLLM_VERSION]"
version=${1:?$usage}
case $version in
  0.23.0) vllm=0.23.0 pins=(transformers==5.5.4) ;;
  0.35.0rc1) vllm=0.35.0 pins=(transformers==5.19.0) ;;
  *) vllm=${3:?$usage} pins=() ;;
esac
stand_in=$(realpath "$(dirname "$0")/../tests/support/npu_on_cpu")
root=$(realpath -m "${2:?$usage}")
python=$root/venv/bin/python
pip() { "$python" -m pip install -q --no-compile "$@"; }
uv() { "$python" -m uv pip install -q -p "$python" "$@"; }

install() {
  rm -rf "$root/built" "$root/compiled" "$root/venv"
  "${PYTHON:-python3}" -m venv "$root/venv"
  pip torch==2.13.0 uv
  uv numpy packaging wheel 'setuptools>=77.0.3,<81' setuptools-scm setuptools-rust
  # vLLM for no device, as vllm-ascend's own guide installs it. Nothing is compiled.
  VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$vllm \
    pip --no-deps --no-binary vllm --no-build-isolation "vllm==$vllm"
  uv "vllm==$vllm" torch==2.13.0 triton==3.6.0 numba scipy pandas decorator 'setuptools<81' \
    "${pins[@]}"
  # What these depend on would bring torch-npu, triton-ascend and another torch.
  # vllm-ascend's MultiConnector imports Mooncake.
  pip --no-deps "vllm-ascend==$version" torchvision==0.28.0 \
    mooncake-transfer-engine-non-cuda==0.3.13.post1
}

recipe="$version $vllm $(sha256sum < "$0")"
if [ "$(cat "$root/built" 2> /dev/null)" != "$recipe" ]; then
  install
  echo "$recipe" > "$root/built"
fi

site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
echo "$stand_in" > "$site/npu_on_cpu.pth"
device=$(sha256sum < "$stand_in/device.cpp")
if [ "$(cat "$root/compiled" 2> /dev/null)" != "$device" ]; then
  g++ -std=c++20 -O1 -w -fPIC -shared -s -I"$site/torch/include" "$stand_in/device.cpp" \
    -o "$root/libascendcl.so" -Wl,-soname,libascendcl.so -L"$site/torch/lib" -ltorch_cpu -lc10
  mv "$root/libascendcl.so" "$root/venv/lib" # a running test keeps the file that it has mapped
  echo "$device" > "$root/compiled"
fi
echo "vllm-ascend $version: ready, $python"
