PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# mmasim, an oracle in the tests, looks for ninja on the path.
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint benchmark

demo: .venv/installed
	$(BIN)/bittrue compare

test: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 4

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed
	$(BIN)/pip install -q -c constraints.txt -e '.[peers]'
	$(BIN)/python benchmarks/matmul.py
	$(BIN)/python benchmarks/decode.py
	$(BIN)/python benchmarks/compare.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv; the first time takes a few minutes."
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
