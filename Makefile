# Needs only Python 3.11+ and make. Each target does its own set-up, in .venv.

PYTHON ?= python3
BIN := .venv/bin
UV_VERSION := 0.13.15
# Without bytecode, every start of Snakemake takes three times as long.
COMPILE ?= 1
SYNC := UV_COMPILE_BYTECODE=$(COMPILE) $(BIN)/uv sync --quiet --frozen --inexact --all-extras

# A third worker keeps two cores busy while a test waits for Slurm.
PYTEST := $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

.PHONY: study setup quick slow-list test soak lint bench schema calibration published

study: setup
	@$(BIN)/cachecliff run

# The tests start hundreds of processes, and none of them should compile the library again.
setup: .venv/.installed
	@$(BIN)/python -m compileall -q workflow/src
	@$(BIN)/python -m cachecliff.simulator

quick: setup
	$(PYTEST) -n 2 -m "not slow"

# Run it on an idle machine when `make quick` has grown slow.
slow-list: setup
	$(PYTEST) -n 2 -m "not slow" --list-slow

test: setup
	$(PYTEST)

# The long forms of some tests, which docs/architecture.md lists.
soak: setup .venv/engines/.installed
	CI=true CACHECLIFF_ENGINES=$(CURDIR)/.venv/engines $(PYTEST) --soak -m soak

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow/rules
	$(BIN)/snakemake --lint

bench: setup
	$(SYNC) --group bench
	@missed=; for script in tests/benchmarks/[!_]*.py; do \
		echo "== $$script"; $(BIN)/python $$script || missed="$$missed $$script"; \
	done; test -z "$$missed" || { echo "Failed or missed a target:$$missed"; exit 1; }

schema: setup
	$(BIN)/python -m cachecliff.studies.config > workflow/schemas/config.schema.yaml

# Refits the shipped curves to NVIDIA's kernel tables and the constants to resources/, which takes a few minutes.
KERNEL_TABLES = 0.13.0.dev202610270000000085
calibration: setup
	$(BIN)/python -m pip download --quiet --no-deps --only-binary=:all: -d work/wheels aisimulate==$(KERNEL_TABLES)
	$(BIN)/python -m cachecliff.calibration.kernel_tables work/wheels/aisimulate-$(KERNEL_TABLES)-*.whl
	$(BIN)/python -m cachecliff.calibration

# Recomputes the committed run. Its seals and measurements come from its ledger, so nothing is probed again.
published: setup
	$(BIN)/cachecliff run --name published

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv==$(UV_VERSION)

.venv/.installed: pyproject.toml uv.lock | $(BIN)/uv
	$(SYNC)
	@touch $@

# The real engines and routers, without their GPU packages, for the test of the printed settings.
.venv/engines/.installed: tests/planning/engines/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0
	$(@D)/bin/pip install --quiet --no-deps -r $<
	$(@D)/bin/pip install --quiet --no-deps --upgrade --target $(@D)/for-lmcache vllm==0.34.0
	@touch $@
