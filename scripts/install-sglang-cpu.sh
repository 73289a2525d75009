#!/usr/bin/env bash
# Install SGLang 0.5.23 beside a CPU build of torch, in a virtual environment of its own: DIR/venv.
#
# usage: install-sglang-cpu.sh DIR
#
# Does nothing when DIR already holds what this script would install. No file of SGLang is changed:
# tests/e2e/sglang/on_cpu stands in for what needs a GPU. SGLang compiles its page hasher on first
# use, with g++ and OpenSSL's headers.
set -euo pipefail

recipe=$(sha256sum < "$0")
root=$(realpath -m "${1:?usage: $0 DIR}")
python=$root/venv/bin/python

[ "$(cat "$root/built" 2> /dev/null)" = "$recipe" ] && exit 0
rm -rf "$root/built" "$root/venv"
"${PYTHON:-python3}" -m venv "$root/venv"
"$python" -m pip install -q torch==2.13.0 uv

# What these depend on would bring CUDA, and another torch.
alone=(sglang==0.5.23 compressed-tensors==0.18.0 torchvision==0.28.0 xgrammar==0.2.7
  mooncake-transfer-engine-non-cuda==0.3.13.post1)
needed=(apache-tvm-ffi==0.1.11 openai==2.8.0 openai-harmony==0.0.4 transformers==5.19.0
  triton==3.7.1 aiohttp dill einops fastapi gguf ipython jsonschema loguru msgspec ninja numpy
  orjson partial-json-parser pillow prometheus-client psutil pybase64 pydantic python-dateutil
  python-multipart pyzmq requests scipy sentencepiece setproctitle soundfile tiktoken tqdm uvicorn
  uvloop watchfiles xxhash zstandard)
"$python" -m uv pip install -q -p "$python" --no-deps "${alone[@]}"
"$python" -m uv pip install -q -p "$python" "${needed[@]}"
echo "$recipe" > "$root/built"
echo "SGLang 0.5.23: ready, $python"
