PYTHON ?= python3
BIN := .venv/bin
TEST := $(BIN)/pytest --dist worksteal

# With this set, each process that a test starts would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-system test-all lint gpu

demo: .venv/installed
	$(BIN)/cil demo

test: .venv/installed
	$(TEST) -n 2 -m "not system"

# The other tests: slower ones, and those that need the Hub, SLURM, network namespaces or Chromium. `.ci/run` sets those up.
# Many of them wait for a scheduler or a server, so a third worker keeps two cores busy.
test-system: .venv/installed
	$(TEST) -n 3 -m system

test-all: test test-system

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# On a machine with a GPU: the benchmark and the CUDA tests. With a folder wheels/, it uses no network and no .venv.
ifeq ($(wildcard wheels),)
gpu: .venv/installed
	PYTHON=$(BIN)/python benchmarks/gpu.sh
else
gpu:
	PYTHON=$(PYTHON) benchmarks/gpu.sh
endif

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
