PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint bench

# The only step that uses the network.
setup: .venv/.installed

.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,examples,grpc,plot]'
	touch $@

demo: setup
	$(BIN)/python -m examples.demo

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers are installed here, since they may need a compiler.
bench: setup
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks.operations
