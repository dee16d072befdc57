# `make test` and `make bench` build their own environment in .venv.
# Given PYTHON=..., they use that interpreter as it is and install nothing.

VENV ?= .venv
BASE_PYTHON ?= python3
# CI has no GPU, but compiles every kernel with the extra's NVRTC.
EXTRAS ?= $(if $(or $(CI),$(shell nvidia-smi -L 2>/dev/null | grep '^GPU')),[cuda])
GROUPS := --group test --group lint

ifndef PYTHON
PYTHON := $(VENV)/bin/python
ENVIRONMENT := $(VENV)/installed$(if $(EXTRAS),-cuda)
endif

.PHONY: test lint bench

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest -n auto $(ARGS)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as main; main()'

bench: $(ENVIRONMENT)
	$(PYTHON) -m benchmarks $(ARGS)

$(VENV)/installed $(VENV)/installed-cuda: pyproject.toml
	$(BASE_PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --upgrade pip
	$(VENV)/bin/python -m pip install --quiet --editable '.$(EXTRAS)' $(GROUPS)
	touch $@
