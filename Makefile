PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all install

demo: .venv/installed
	$(BIN)/marl train active-pose

test: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PYTEST) -m 'not slow'

test-all: test
	$(PYTEST) -m slow

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "marl needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

# The official UnrealCV client, an outside check on the simulator, would bring a second OpenCV.
.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev,doom,envs,export,models,search]'
	$(INSTALL) --no-deps unrealcv
	touch $@
