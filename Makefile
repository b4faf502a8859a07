PYTHON ?= python3
BIN := .venv/bin
PARALLEL := --numprocesses 2 --dist worksteal

.PHONY: setup demo test test-slow test-oldest lint bench

# Only the steps that install use the network.
setup: .venv/.installed

.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[data,dev,examples,grpc,plot]'
	touch $@

demo: setup
	$(BIN)/python -m examples.demo

test: setup
	$(BIN)/pytest $(PARALLEL) -m 'not slow'

test-slow: setup
	$(BIN)/pytest $(PARALLEL) -m slow

.venv-oldest/.installed: setup.cfg constraints-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --constraint constraints-oldest.txt --editable '.[data,dev,examples,grpc,plot]'
	touch $@

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/pytest $(PARALLEL)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers are installed here, since they may need a compiler.
bench: setup
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks.whole_runs
