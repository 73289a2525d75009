PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ascend-store
BIN := .venv/bin
VLLM := $(CACHE)/vllm-0.35.0
VLLM_BIN := $(VLLM)/venv/bin
VLLM_023 := $(CACHE)/vllm-0.23.0
SGLANG := $(CACHE)/sglang-0.5.23
PYTEST := $(shell grep ^pytest requirements-dev.txt)

# With this set, every engine that starts compiles all its imports again.
unexport PYTHONDONTWRITEBYTECODE

SUITES := test-admin test-promises test-vllm test-sglang test-backends test-helm

.PHONY: test test-all $(SUITES) test-gpu test-gpu-vllm bench-gpu lint demo bench proto \
	bench-sglang test-release soak engines vllm vllm-0.23 sglang

test: lint
	$(BIN)/pytest tests/ut tests/e2e/pip

test-all $(SUITES): export PYTEST_ADDOPTS += --no-skips

test-all: test $(SUITES)

test-admin: .venv/ready
	$(BIN)/pytest tests/e2e/admin

test-promises: .venv/ready
	$(BIN)/pytest tests/simulation tests/fuzz tests/release/test_manual.py tests/release/test_upgrades.py

test-release: .venv/ready
	$(BIN)/pytest tests/release

soak: vllm
	scripts/only-loopback.sh $(VLLM_BIN)/python -m tests.soak $(ARGS)

test-vllm: vllm vllm-0.23
	$(VLLM_BIN)/python -m pytest tests/e2e/vllm
	$(VLLM_023)/venv/bin/python -m pytest tests/e2e/vllm_023

test-sglang: sglang
	scripts/only-loopback.sh $(SGLANG)/venv/bin/python -m pytest tests/e2e/sglang

# A process for each file: importing two of the backends' libraries into one can crash it.
test-backends: vllm
	status=0; for file in tests/e2e/backends/test_*.py; do \
		scripts/only-loopback.sh $(VLLM_BIN)/python -m pytest $$file || status=1; \
	done; exit $$status

# Needs root, to run Pods under their own user ids.
test-helm: vllm
	$(VLLM_BIN)/python -m pytest tests/e2e/helm

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

proto:
	scripts/generate-proto.sh

# On vLLM once `make vllm` has built it, else on Transformers.
demo: $(if $(wildcard $(VLLM)/built),vllm,.venv/ready)
	$(if $(wildcard $(VLLM)/built),$(VLLM_BIN),$(BIN))/ascend-store demo $(ARGS)

# Some backends listen on every address, so this runs where there is only loopback.
bench: vllm
	scripts/only-loopback.sh $(VLLM_BIN)/python -m benchmarks $(ARGS)

bench-sglang: sglang
	scripts/only-loopback.sh $(SGLANG)/venv/bin/python -m benchmarks $(ARGS)

.PHONY: image test-image
IMAGE ?= ascend-store
BACKENDS ?= mooncake-cpu

image:
	buildah build --layers -f deploy/Dockerfile -t $(IMAGE) --build-arg BACKENDS=$(BACKENDS) \
		$(if $(BASE),--build-arg BASE=$(BASE)) .

# As root. It is no part of test-all, since the base comes from a registry.
test-image: image .venv/ready
	IMAGE=$(IMAGE) BACKENDS=$(BACKENDS) $(BIN)/pytest tests/image

# These three install nothing: they run on the torch or the vLLM that a GPU's owner has.
NEED = @$(PYTHON) -c 'import sys; from importlib.util import find_spec; \
	missing = [name for name in sys.argv[1:] if not find_spec(name)]; \
	missing and sys.exit("missing " + ", ".join(missing) + \
	": beside a CUDA build of torch, run `pip install . pytest`")' torch msgspec numpy rich typer xxhash

test-gpu:
	$(NEED) pytest
	$(PYTHON) -m pytest tests/gpu

bench-gpu:
	$(NEED)
	$(PYTHON) -m benchmarks.gpu

test-gpu-vllm:
	$(NEED) pytest
	@$(PYTHON) -c 'import sys; from vllm.platforms import current_platform as p; \
		p.is_cuda() or sys.exit("this needs an NVIDIA GPU and a CUDA build of vLLM")'
	TEST_ON_GPU=1 $(PYTHON) -m pytest $(addprefix tests/e2e/vllm/test_,hits.py faults.py layouts.py)

# The slow part of the next three, which writes nothing in this tree.
engines:
	PYTHON=$(PYTHON) scripts/build-vllm-cpu.sh 0.35.0 $(VLLM)
	PYTHON=$(PYTHON) scripts/build-vllm-cpu.sh 0.23.0 $(VLLM_023)
	PYTHON=$(PYTHON) scripts/install-sglang-cpu.sh $(SGLANG)

vllm:
	PYTHON=$(PYTHON) scripts/build-vllm-cpu.sh 0.35.0 $(VLLM)
	$(VLLM_BIN)/python -m pip install -q -e . -r requirements-backends.txt $(PYTEST)

vllm-0.23:
	PYTHON=$(PYTHON) scripts/build-vllm-cpu.sh 0.23.0 $(VLLM_023)
	$(VLLM_023)/venv/bin/python -m pip install -q -e . $(PYTEST)

sglang:
	PYTHON=$(PYTHON) scripts/install-sglang-cpu.sh $(SGLANG)
	$(SGLANG)/venv/bin/python -m pip install -q -e . $(PYTEST) $(shell grep ^redis requirements-dev.txt)

.venv/ready: pyproject.toml requirements-dev.txt ascend_store/hostcopy/_native.c
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	touch $@
