PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-installed lint bench chaos

demo: .venv/installed
	$(BIN)/lknn demo

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-installed: .venv/installed
	$(BIN)/pytest tests/installed

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python -m benchmarks.search $(SETS)
	$(BIN)/python -m benchmarks.planning
	$(BIN)/python -m benchmarks.jobs

chaos: .venv/installed
	LKNN_CHAOS_FAULTS=112 $(BIN)/pytest --capture no tests/processes/test_chaos.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@
