PYTHON ?= python3
BIN := .venv/bin
SENTENCE ?= It came the next day. After two weeks the motor burned out.

.PHONY: demo test test-all lint docs example install

demo: install  ## Install everything and explain a review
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

docs: install  ## Write the pages and notebooks that are generated, and build the manual in site/
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[docs]'
	$(BIN)/typer knn_pipeline.cli.app utils docs --name knn-explain --title "All flags" --output docs/reference/flags.md
	for page in why fixing; do \
		sed -E 's,\]\(([a-z/-]+\.(md|png)),](../../docs/\1,g' docs/$$page.md | \
		$(BIN)/jupytext --quiet --update --from md --to ipynb --output examples/notebooks/$$page.ipynb; \
	done
	$(BIN)/zensical build --clean --strict

example: install  ## Encode the example and the stock sentences again, after a change to them or to how datastores are built
	$(BIN)/python -m knn_pipeline.example

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "knn_pipeline needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
