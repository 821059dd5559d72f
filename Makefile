PYTHON ?= python3
BIN := .venv/bin
FLOORS := $(CURDIR)/.venv-floors
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: demo test test-installed test-floors lint docs bench bench-jobs gpu-check chaos

demo: .venv/lknn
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

docs: .venv/installed
	$(BIN)/python docs/options.py

bench: .venv/installed
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python -m benchmarks.search $(SETS)

bench-jobs: .venv/installed
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python -m benchmarks.races
	$(BIN)/python -m benchmarks.distances
	$(BIN)/python -m benchmarks.estimators
	$(BIN)/python -m benchmarks.sparse
	$(BIN)/python -m benchmarks.planning
	$(BIN)/python -m benchmarks.jobs
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.filters
	$(BIN)/python -m benchmarks.changes

gpu-check: .venv/installed
	$(BIN)/python -m benchmarks.gpu $(OPTIONS)

chaos: .venv/installed
	LKNN_CHAOS_FAULTS=112 $(BIN)/pytest --capture no tests/processes/test_chaos.py

# The lowest version of each dependency that pyproject.toml allows, in an environment of its own.
test-floors: export PIP_CONSTRAINT := $(FLOORS)/constraints.txt
test-floors:
	$(PYTHON) -m venv --clear $(FLOORS)
	grep -oE '"[a-z0-9-]+(\[[a-z,]+\])?>=[0-9.]+' pyproject.toml \
		| sed -E 's/"//; s/\[.*\]//; s/>=/==/' > $(PIP_CONSTRAINT)
	$(FLOORS)/bin/pip install setuptools
	$(FLOORS)/bin/pip install --no-build-isolation --editable '.[s3,xlsx,hdf5,dashboard]'
	cd $(FLOORS) && PREFECT_HOME=$(FLOORS)/prefect bin/lknn demo
	# Left to itself, pip would try hundreds of releases to find the boto3 that suits s3fs.
	$(FLOORS)/bin/pip install --no-build-isolation --editable '.[dev]' \
		"$$($(FLOORS)/bin/pip freeze | sed -n 's/^botocore==/boto3==/p')"
	$(FLOORS)/bin/pytest --numprocesses 2 --dist loadfile

.venv/lknn: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	nvidia-smi --list-gpus 2>/dev/null || infra/install-torch.sh $(BIN)/python
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q lknn
	touch $@

.venv/installed: .venv/lknn
	$(INSTALL) --editable '.[dev]'
	touch $@
