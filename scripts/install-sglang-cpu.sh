#!/usr/bin/env bash
# Install SGLang beside a CPU build of torch, in a virtual environment of its own: DIR/venv.
#
# usage: install-sglang-cpu.sh VERSION DIR
#
# VERSION is a release such as 1.0.1. The packages that SGLang pins get the versions that this
# release asks for, except torch.
#
# Does nothing when DIR already holds what this script would install. No file of SGLang is changed:
# tests/support/sglang/on_cpu stands in for what needs a GPU. SGLang compiles its page hasher on first
# use, with g++ and OpenSSL's headers.
set -euo pipefail

usage="usage: $0 VERSION DIR"
version=${1:?$usage}
root=$(realpath -m "${2:?$usage}")
python=$root/venv/bin/python

recipe="$version $(sha256sum < "$0")"
[ "$(cat "$root/built" 2> /dev/null)" = "$recipe" ] && exit 0
rm -rf "$root/built" "$root/venv"
"${PYTHON:-python3}" -m venv "$root/venv"
"$python" -m pip install -q --no-compile torch==2.13.0 uv

install() {
  "$python" -m uv pip install -q -p "$python" "$@"
}

# What these depend on would bring CUDA, and another torch.
install --no-deps "sglang==$version" torchvision==0.28.0 \
  mooncake-transfer-engine-non-cuda==0.3.13.post1
"$python" - > "$root/constraints.txt" << 'PYTHON'
import re
from importlib.metadata import requires

for requirement in requires("sglang"):
    if "extra ==" not in requirement and not requirement.startswith("torch"):
        print(re.sub(r"\[.*?\]", "", requirement))
PYTHON
install --no-deps -c "$root/constraints.txt" compressed-tensors xgrammar

# Of SGLang's other dependencies, these are the ones that a server on the CPU imports.
json_library=$(grep -oE '^(meteorjson|orjson)' "$root/constraints.txt")
install -c "$root/constraints.txt" triton==3.7.1 "$json_library" aiohttp apache-tvm-ffi blake3 dill \
  einops fastapi gguf ipython jsonschema loguru msgspec ninja numpy openai openai-harmony \
  partial-json-parser pillow prometheus-client psutil pybase64 pydantic python-dateutil \
  python-multipart pyzmq requests scipy sentencepiece setproctitle soundfile tiktoken tqdm \
  transformers uvicorn uvloop watchfiles xxhash zstandard
echo "$recipe" > "$root/built"
echo "SGLang $version: ready, $python"
