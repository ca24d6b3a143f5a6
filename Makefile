PYTHON ?= python3
GODOT ?= godot
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# On every core, where pip would use one. Some packages hold files for other Pythons, which do not compile.
COMPILE := $(BIN)/python -m compileall -qq -j 0 .venv/lib 2>/dev/null || true
# One more worker than CI has cores, since many tests wait for other processes.
PYTEST := $(BIN)/pytest --numprocesses 3
LOWEST := .venv-lowest/bin
LOWEST_TESTS ?= tests/cli/test_commands.py tests/devices/test_pretend_gpu.py tests/envs/test_vmas.py \
	tests/experiments/test_exporting.py tests/experiments/test_watching.py tests/reports tests/rllib/test_scripts.py

.PHONY: docs demo test test-slow test-lowest lint test-quick install gpu-wheels lookout

demo: .venv/installed
	$(BIN)/marl train active-pose-demo

test: .venv/installed-dev
	$(MAKE) --no-print-directory --jobs 2 lint test-quick

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-quick: .venv/installed-dev
	$(PYTEST) --dist loadfile --no-loadscope-reorder -m 'not slow'

# Few and long, so they are handed out one at a time.
test-slow: .venv/installed-dev
	$(PYTEST) --dist load --maxschedchunk 1 -m slow

# Trains on the lowest versions that pyproject.toml allows. pip cannot choose those, so uv does.
test-lowest: .venv-lowest/installed
	$(LOWEST)/pytest --disable-warnings $(LOWEST_TESTS)

# Writes site/, and fails on a dead link or anchor.
docs: .venv/installed-dev
	$(BIN)/python -m mkdocs build

install: .venv/installed

# The game of the `godot-lookout` preset. Needs Godot 4, with its export templates.
lookout:
	mkdir -p build
	$(GODOT) --headless --path binaries/lookout --export-release Linux $(CURDIR)/build/lookout.x86_64

gpu-wheels: .venv/installed
	$(BIN)/python benchmarks/pack_wheels.py wheels

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "marl needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	$(COMPILE)
	touch $@

# UnrealCV's client and rtmlib, outside checks on the simulator and the decoders, would bring a second OpenCV.
# The `jaxmarl` extra would bring dozens of packages that its envs never import, such as Google Cloud's clients.
# PyFlyt, for examples/drones.py, would bring NumPy 1, though it runs on 2.
.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev,docs,doom,envs,export,models,search]'
	$(INSTALL) --no-deps unrealcv rtmlib flax jaxmarl PyFlyt pybullet
	$(COMPILE)
	touch $@

.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	$(LOWEST)/python -m pip install --quiet uv
	$(LOWEST)/uv pip install --quiet --python $(LOWEST)/python --resolution lowest-direct \
		--editable '.[doom,envs,export,models,search]'
	$(LOWEST)/uv pip install --quiet --python $(LOWEST)/python hypothesis pytest pytest-timeout
	touch $@
