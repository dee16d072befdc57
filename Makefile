# These targets build their own environment in .venv.
# Given PYTHON=..., they use that interpreter as it is and install nothing.

VENV ?= .venv
BASE_PYTHON ?= python3
# CI has no GPU, but compiles every kernel with the extra's NVRTC.
CUDA ?= $(or $(CI),$(shell nvidia-smi -L 2>/dev/null | grep '^GPU'))
EXTRAS := lab,dask
ifneq ($(CUDA),)
EXTRAS := lab,dask,cuda
endif
GROUPS := --group test --group lint

ifndef PYTHON
PYTHON := $(VENV)/bin/python
ENVIRONMENT := $(VENV)/installed$(if $(CUDA),-cuda)
endif

.PHONY: test lint lint-js bench lab

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest -n auto --dist worksteal $(ARGS)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -m mypy notebooks/*.py
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as main; main()'

# The only target that needs Node.js.
lint-js:
	cd widgets && npx --yes @biomejs/biome@2.6.12 ci --error-on-warnings

lab: $(ENVIRONMENT)
	$(PYTHON) -m jupyterlab --ip=127.0.0.1 --ServerApp.root_dir=. $(ARGS) notebooks/00_tour.ipynb

bench: $(ENVIRONMENT)
	$(PYTHON) -m benchmarks $(ARGS)

$(VENV)/installed $(VENV)/installed-cuda: pyproject.toml
	$(BASE_PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --upgrade pip
	$(VENV)/bin/python -m pip install --quiet --editable '.[$(EXTRAS)]' $(GROUPS)
	touch $@
