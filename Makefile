PYTHON ?= python3
BIN := .venv/bin
# Many tests wait, for a server or a time limit, so there are more workers than cores. tests/conftest.py orders the files.
WORKERS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 2)
PYTEST = --quiet --numprocesses $(WORKERS) --maxprocesses 8 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-wheel test-oldest lint benchmarks

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet $(PIP_OPTIONS) --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/tilebank demo $(if $(SLIDES),--slides "$(SLIDES)")

# Hundreds of tests start a process, and each would compile the package anew where Python writes no bytecode.
test: install
	$(BIN)/python -m compileall -q tilebank
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST) $(TESTS)

test-wheel: install
	.ci/wheel

# Each `name>=version` of pyproject.toml is installed at exactly that version.
test-oldest:
	$(PYTHON) -m venv build/oldest
	sed -nE '/^\[project/,$$ s/.*"([[:alnum:]._-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > build/oldest/bounds.txt
	build/oldest/bin/pip install --quiet --constraint build/oldest/bounds.txt --editable '.[dev]'
	OMP_NUM_THREADS=1 build/oldest/bin/pytest $(PYTEST) $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

benchmarks: install
	$(BIN)/python -m benchmarks
