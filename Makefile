PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc tests/emulator -name '*.h' -o -name '*.cpp' -o -name '*.cu*')

.PHONY: demo test lint bench performance setup gpu-check sanitize long-runs restart-check install-check api

demo: setup
	$(BIN)/python examples/sinusoid.py

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n logical --maxprocesses 8

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

bench: setup
	$(BIN)/pytest -q bench -W ignore --benchmark-quiet

# Rewrites docs/performance.md. An interrupted run resumes, and ONLY="test_maml and sine" selects.
# CCA's alternatives are faster on one thread. Status 5 means that nothing was left to measure.
MEASURE = $(BIN)/pytest -q -W ignore --benchmark-quiet --store --resume -k "$(ONLY)"
performance: setup
	$(MEASURE) $(filter-out bench/test_cca.py,$(wildcard bench/test_*.py)) || test $$? = 5
	OMP_NUM_THREADS=1 $(MEASURE) bench/test_cca.py || test $$? = 5
	$(if $(ONLY),,$(BIN)/python -m bench.scaling)
	$(BIN)/python -m bench.report
	rm -f outputs/performance-progress.txt

# Rewrites docs/api.md from the docstrings.
api: setup
	$(BIN)/python -m scripts.api_reference

# The checks that take too long for `make test`.
sanitize: .venv/.installed
	PYTHON=$(BIN)/python bash scripts/sanitize.sh

long-runs: setup
	OMP_NUM_THREADS=1 METAOPT_STEPS=10000 $(BIN)/pytest -q -s tests/engines/test_long_runs.py

restart-check: setup
	METAOPT_RELAUNCH=1 $(BIN)/pytest -q tests/distributed/test_torchrun.py

install-check:
	PYTHON=$(PYTHON) bash scripts/install_check.sh

setup: .venv/.built

.venv/.installed: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt
	touch $@

.venv/.built: .venv/.installed pyproject.toml setup.py CMakeLists.txt $(filter csrc/%,$(NATIVE))
	@echo "Compiling the kernels, which takes a minute or two"
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

# Needs no network: it uses the torch, pytest, CMake and CUDA toolkit that $(PYTHON) already has.
gpu-check:
	PYTHON=$(PYTHON) ONLY="$(ONLY)" bash scripts/gpu_check.sh $(PARTS)
