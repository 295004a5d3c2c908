PYTHON ?= python3
BIN := .venv/bin
SENTENCE ?= The zip gave way on the second day of our trip.

.PHONY: demo test test-all lint install

demo: install  ## Install everything and explain a sentence
	$(BIN)/knn-explain explain "$(SENTENCE)"

test: install  ## Install everything and run the default tests; PYTEST_ARGS are passed on
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(PYTEST_ARGS)

test-all:  ## Also the slow tests, and those on the public data in KNN_PIPELINE_TEST_DATA
	$(MAKE) test PYTEST_ARGS="-m '' $(PYTEST_ARGS)"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "knn_pipeline needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
