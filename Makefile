PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow lint

install: .venv/installed

.venv/installed: pyproject.toml infra/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ddpipe needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint infra/constraints.txt --editable '.[dev]'
	touch $@

.venv/peers/installed: infra/peers.txt | install
	rm -rf .venv/peers
	$(BIN)/pip install --quiet --no-deps --target .venv/peers --requirement infra/peers.txt
	touch $@

demo: install
	$(BIN)/ddpipe demo

test: install .venv/peers/installed
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow'

test-slow: install .venv/peers/installed
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
