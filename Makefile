PYTHON ?= python3
CUDA ?= cuda
VENV ?= .venv
# More arguments for pip, such as a version of jax.
PIP_ARGS ?=
BIN := $(VENV)/bin

.PHONY: demo test test-optimised lint docs bench gpu

demo: $(VENV)/.has-core
	$(BIN)/splinterjax demo

# Two workers share the cores, so BLAS must not spin on both.
test: $(VENV)/.has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

# With no flags of ours, XLA compiles as it does for users.
test-optimised:
	XLA_FLAGS= $(MAKE) test ARGS="-m optimised $(ARGS)"

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-docs $(VENV)/.has-audit
	$(BIN)/sphinx-build -q -W -E docs site

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# With a driver older than 580, give CUDA=cuda12.
gpu: $(VENV)/.has-$(CUDA)
	$(BIN)/python -m pip install -q gmmx threadpoolctl
	$(BIN)/python -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp per extra; "core" is the package alone.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".$(if $(filter core,$*),,[$*])" $(PIP_ARGS)
	touch $@
