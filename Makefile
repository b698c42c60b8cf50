# Needs only Python 3.11+ and make. Each target does its own set-up, in .venv.

PYTHON ?= python3
BIN := .venv/bin
UV_VERSION := 0.13.15
# Without bytecode, every start of Snakemake takes three times as long.
SYNC := UV_COMPILE_BYTECODE=1 $(BIN)/uv sync --quiet --frozen --inexact --all-extras

.PHONY: study setup test lint bench schema published

study: setup
	@$(BIN)/cachecliff run

setup: .venv/.installed

test: setup
	$(BIN)/pytest -n 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow/rules
	$(BIN)/snakemake --lint

bench: setup
	$(SYNC) --group bench
	$(BIN)/python tests/benchmarks/headroom.py

schema: setup
	$(BIN)/python -m cachecliff.studies.config > workflow/schemas/config.schema.yaml

# Recomputes the committed run. Its seals and measurements come from its ledger, so nothing is probed again.
published: setup
	$(BIN)/cachecliff run --name published

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv==$(UV_VERSION)

.venv/.installed: pyproject.toml uv.lock | $(BIN)/uv
	$(SYNC)
	$(BIN)/python -m compileall -q workflow/src
	@touch $@
