# Each target sets up what it needs in $(VENV). Nothing is installed anywhere else.
VENV ?= .venv
BIN = $(VENV)/bin
PYTHON ?= $(shell for python in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check
# The tests start hundreds of processes, each of which would compile every library anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint format bench dev lock

# Kill a shop while it charges cards, look inside its journal, and let it finish.
demo: $(VENV)/.core
	@$(BIN)/python examples/demo.py

# All tests, or some: make test ARGS="tests/kernel -k abort"
test: dev
	$(BIN)/python -m pytest -n 3 --dist worksteal $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Harness beside its peers. See benchmarks/README.md.
bench: dev
	$(BIN)/python -m benchmarks $(ARGS)

# Every extra and every development tool, at the locked versions.
dev: $(VENV)/.dev

# Bring the lock in line with pyproject.toml. To take newer versions: make lock ARGS=--upgrade
lock: | $(BIN)/python
	$(INSTALL) uv
	$(BIN)/uv pip compile pyproject.toml --quiet --universal --python-version 3.11 \
		--all-extras --group dev --no-annotate --custom-compile-command "make lock" \
		--output-file requirements.lock $(ARGS)

$(BIN)/python:
	$(if $(PYTHON),,$(error Python 3.11 or later is not on PATH: install it, or pass PYTHON=its-path))
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.core: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) --constraint requirements.lock --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.core
	$(INSTALL) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --requirement requirements.lock
	@touch $@
