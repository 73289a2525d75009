PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ascend-store
BIN := .venv/bin
VLLM := $(CACHE)/vllm-0.35.0
VLLM_BIN := $(VLLM)/venv/bin

# With this set, every engine that starts compiles all its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-all lint demo bench vllm

test: lint
	$(BIN)/pytest tests/ut tests/e2e/pip

test-all: lint vllm
	$(BIN)/pytest --no-skips tests/ut tests/e2e/pip
	$(VLLM_BIN)/python -m pytest --no-skips tests/e2e/vllm

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# On vLLM once `make vllm` has built it, else on Transformers.
demo: $(if $(wildcard $(VLLM)/built),vllm,.venv/ready)
	$(if $(wildcard $(VLLM)/built),$(VLLM_BIN),$(BIN))/ascend-store demo $(ARGS)

# The peer, Mooncake, listens on every address, so this runs where there is only loopback.
bench: vllm
	$(VLLM_BIN)/python -m pip install -q mooncake-transfer-engine-non-cuda==0.3.13.post1
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh \
		$(VLLM_BIN)/python -m benchmarks $(ARGS)

vllm:
	PYTHON=$(PYTHON) scripts/build-vllm-cpu.sh $(VLLM)
	$(VLLM_BIN)/python -m pip install -q -e . $(shell grep ^pytest requirements-dev.txt)

.venv/ready: pyproject.toml requirements-dev.txt ascend_store/hostcopy/_native.c
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	touch $@
