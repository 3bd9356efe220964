PYTHON ?= python3
BIN := .venv/bin

NODE := .venv/node
PARALLEL := --dist loadgroup --no-loadscope-reorder --numprocesses
WITH_TRANSFORMERS := PYTHONPATH=$(CURDIR)/.venv/peers $(BIN)/pytest tests/with_transformers --numprocesses 2

# uv reads none of pip's settings. It also compiles no bytecode, so Python must be allowed to cache its own.
UV := $(BIN)/uv pip install $(PIP_FIND_LINKS:%=--find-links %) $(PIP_INDEX_URL:%=--default-index %)
PINNED := --python $(BIN)/python --constraint infra/constraints.txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-node lint bundle

install: .venv/installed

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ddpipe needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint infra/constraints.txt uv

# An install without the test dependencies.
.venv/usable: pyproject.toml infra/constraints.txt | $(BIN)/uv
	$(UV) $(PINNED) --editable .
	touch $@

.venv/installed: pyproject.toml infra/constraints.txt | $(BIN)/uv
	$(UV) $(PINNED) --editable '.[dev]'
	touch $@

.venv/peers/installed: infra/peers.txt | install
	rm -rf .venv/peers
	$(UV) --quiet --python $(BIN)/python --no-deps --target .venv/peers --requirement infra/peers.txt
	touch $@

demo: .venv/usable
	$(BIN)/ddpipe demo

test: install .venv/peers/installed
	$(BIN)/pytest $(PARALLEL) 2 -m 'not slow'
	$(WITH_TRANSFORMERS) -m 'not slow'

# One more process than for the quick tests, because these often wait for a server.
test-slow: install .venv/peers/installed
	$(BIN)/pytest $(PARALLEL) 3 -m slow
	$(WITH_TRANSFORMERS) -m slow

# Wheels for a GPU node with no network. pip matches platform tags exactly, so every tag that they use is listed.
bundle: install
	rm -rf dist/bundle
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --python-version 3.12 --dest dist/bundle/wheels \
		$(foreach tag,2014 _2_17 _2_24 _2_28,--platform manylinux$(tag)_x86_64) \
		--constraint infra/constraints.txt --requirement infra/bundle/wheels.txt
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist/bundle/wheels .
	cp infra/bundle/run.py infra/bundle/node.txt dist/bundle/

# The software of such a node, without a GPU. It takes 5 GB.
$(NODE)/installed: infra/bundle/node.txt | $(BIN)/uv
	test -x $(NODE)/bin/python || micromamba create --quiet --yes --prefix $(CURDIR)/$(NODE) --channel conda-forge python=3.12 pip
	$(UV) --quiet --python $(NODE)/bin/python --requirement $< pytest pytest-xdist
	touch $@

# Runs the bundle's script and the trainer's tests in that environment, and the CUDA code paths on a fake GPU.
test-node: bundle $(NODE)/installed
	rm -rf $(NODE)/bundled
	$(NODE)/bin/python -m pip install --quiet --no-deps --no-compile --target $(NODE)/bundled dist/bundle/wheels/*.whl
	PYTHONPATH=$(CURDIR)/$(NODE)/bundled $(NODE)/bin/python -m pytest $(PARALLEL) 2 -m 'not slow' \
		tests/node/rehearsal.py tests/train tests/model/test_attention.py tests/model/test_transformer.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
