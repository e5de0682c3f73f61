# Each target makes the virtual environment that it needs, and installs no more than it uses.
PYTHON ?= python3
NEWER_PYTHON ?= python3.12
VENV := .venv
BIN := $(VENV)/bin
NO_TORCH := .venv-no-torch
INSTALL := -m pip install --quiet

# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-no-torch soak bench

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The newest zarr and numcodecs need Python 3.12. Tests that need torch are left out where it is absent.
test-no-torch: $(NO_TORCH)/.installed
	$(NO_TORCH)/bin/python -m pytest -n 2 $(ARGS)

soak: $(VENV)/.dev
	SPILLCACHE_SOAK=1 $(BIN)/python -m pytest tests/durability $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch goes first, or the package's own range would fetch the newest release.
$(VENV)/.package: pyproject.toml requirements/torch.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) -r requirements/torch.txt
	$(BIN)/python $(INSTALL) -e .
	touch $@

$(VENV)/.dev: $(VENV)/.package requirements/pip.txt requirements/dev.txt requirements/no-torch.txt
	$(BIN)/python $(INSTALL) -r requirements/pip.txt
	$(BIN)/python $(INSTALL) -r requirements/dev.txt
	touch $@

$(VENV)/.bench: $(VENV)/.dev requirements/bench.txt
	$(BIN)/python $(INSTALL) -r requirements/bench.txt
	touch $@

$(NO_TORCH)/.installed: pyproject.toml requirements/no-torch.txt
	$(NEWER_PYTHON) -m venv $(NO_TORCH)
	$(NO_TORCH)/bin/python $(INSTALL) --upgrade -r requirements/no-torch.txt
	$(NO_TORCH)/bin/python $(INSTALL) --no-deps -e .
	touch $@
