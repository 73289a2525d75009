#!/usr/bin/env bash
# Build an official vLLM release for the CPU, in a virtual environment of its own: DIR/venv.
#
# usage: build-vllm-cpu.sh VERSION DIR
#
# 0.36.0, 0.35.0 and 0.23.0 are known to build, and their source releases are checked by hash.
# Takes up to six minutes, and nothing when DIR already holds what this script would build.
# Needs x86-64 with AVX2, g++ 12 and Python's headers. vLLM's own CPU build wants a newer compiler,
# oneDNN and triton-cpu, so this one compiles only the AVX2 kernels and selects the model runner
# that needs no Triton. The scheduler and the connector code stay as released.
set -euo pipefail

usage="usage: $0 VERSION DIR"
version=${1:?$usage}
pins=() runner=(csrc/cpu/input_batch.cpp csrc/cpu/block_table.cpp)
# Attention takes most of the time, for each size of head. Only the main build serves any model,
# unless HEAD_SIZES limits it too.
head_sizes="32, 64, 128"
case $version in
  0.36.0)
    sha256=bed160ade6d9683b1001be352e5c8f23a32173185044aca96a8d0f23223f369a
    head_sizes=${HEAD_SIZES:-} ;;
  0.35.0)
    sha256=758a8282ddf63ef398bed8a94f4721f7030c97b87a9224ff3fae7039d83a538a ;;
  0.23.0)
    sha256=760269db3d9611e12e524681df1bca0977d5d2f5fcb4481cc34d33efc4ae7ff5
    pins=('transformers<5.12') runner=() ;;
  *) sha256= ;;
esac
recipe="$version $head_sizes $(sha256sum < "$0")"
root=$(realpath -m "${2:?$usage}")
python=$root/venv/bin/python

[ "$(cat "$root/built" 2> /dev/null)" = "$recipe" ] && exit 0
rm -rf "$root/built" "$root/venv" "$root/vllm-$version"
mkdir -p "$root"
cd "$root"

fetch() {
  "${PYTHON:-python3}" -m venv venv
  "$python" -m pip install -q --no-compile torch==2.13.0 uv numpy packaging wheel \
    'setuptools>=77.0.3,<81' setuptools-scm setuptools-rust
  echo "vllm==$version${sha256:+ --hash=sha256:$sha256}" > source.txt
  # pip runs setup.py to read the metadata, and that would look for a GPU.
  VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version "$python" -m pip download -q \
    --no-deps --no-binary vllm --no-build-isolation -r source.txt
  tar xzf "vllm-$version.tar.gz" --no-same-owner
  rm "vllm-$version.tar.gz" source.txt
  "$python" -m uv pip install -q -p "$python" -r "vllm-$version/requirements/common.txt" \
    torch==2.13.0 numba==0.65.0 'setuptools<81' "${pins[@]}"
  "$python" -m uv pip uninstall -q -p "$python" triton # the CUDA build, which a dependency brings
}

compile() {
  [ -z "$head_sizes" ] || sed -i -e "s/^HEAD_DIMS_32 = .*/HEAD_DIMS_32 = [$head_sizes]/" \
    -e 's/^HEAD_DIMS_16 = .*/HEAD_DIMS_16 = []/' csrc/cpu/generate_cpu_attn_dispatch.py
  (cd csrc/cpu && "$python" generate_cpu_attn_dispatch.py > /dev/null)
  # Without its oneDNN operators, vLLM falls back to torch's linear layers.
  "$python" - << 'PY'
import pathlib, re
bindings = pathlib.Path("csrc/cpu/torch_bindings.cpp")
guard = r"(// Quantization\n)#if (?:.*\\\n)*.*\n(?=.*oneDNN)"
text, count = re.subn(guard, r"\1#if 0\n", bindings.read_text())
assert count == 1, "the oneDNN operators are not where they were"
bindings.write_text(text)
PY
  local sources flags
  mapfile -t sources < <(sed -n '/set(VLLM_EXT_SRC_AVX2/,/)/p' cmake/cpu_extension.cmake |
    grep -o 'csrc/[^"]*' | grep -v dnnl)
  sources+=("${runner[@]}")
  mkdir obj
  ln -s "$site/torch" obj/torch
  ln -s "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')" obj/python
  flags=(-std=c++20 -O2 -w -fPIC -fopenmp -mavx2 -mfma -mf16c -DNDEBUG -DPy_LIMITED_API=3
    -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2 -DTORCH_EXTENSION_NAME=_C
    -Icsrc -isystem obj/python -isystem obj/torch/include
    -isystem obj/torch/include/torch/csrc/api/include)
  echo '#include <torch/all.h>' > obj/torch.h
  g++ "${flags[@]}" -x c++-header obj/torch.h
  printf '%s\n' "${sources[@]}" |
    xargs -P "${JOBS:-2}" -I{} g++ "${flags[@]}" -include obj/torch.h -c {} -o {}.o
  g++ -shared -s -fopenmp -o vllm/_C.abi3.so "${sources[@]/%/.o}" \
    -Lobj/torch/lib -ltorch -ltorch_cpu -lc10
  rm -r obj "${sources[@]/%/.o}"
  for isa in AVX2 AVX512; do ln -s _C.abi3.so "vllm/_C_$isa.abi3.so"; done
}

install() {
  sed -i -e '/return not HAS_TRITON and/s/ and .*//' \
    -e '/x86 CPUs requires Triton/s/raise .*/pass/' vllm/platforms/cpu.py
  cat >> vllm/platforms/cpu.py << 'PY'

# This build has AVX2 kernels alone, whatever the CPU offers.
for _isa in ("avx512", "avx512_bf16", "amx_tile"):
    setattr(torch.cpu, f"_is_{_isa}_supported", lambda: False)
PY
  ln -s "$PWD/vllm" "$site/vllm"
  local info=$site/vllm-$version+cpu.dist-info # vLLM picks its platform by this suffix
  mkdir "$info"
  printf 'Metadata-Version: 2.1\nName: vllm\nVersion: %s+cpu\n' "$version" > "$info/METADATA"
  cp vllm.egg-info/entry_points.txt "$info"
}

echo "vLLM $version: fetching"
fetch
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cd "vllm-$version"
echo "vLLM $version: compiling"
compile
install
echo "$recipe" > "$root/built"
echo "vLLM $version: ready, $python"
