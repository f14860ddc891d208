# PYTHON is the interpreter whose torch, Triton and AITER are to be used, if it has them.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: check test lint bench setup

check: setup
	$(BIN)/python -m pytest -m contract $(ARGS)

test: setup
	$(BIN)/python -m pytest $(ARGS)

lint: setup
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy src
	$(BIN)/python -c 'from importlinter.cli import lint_imports_command as main; main()'

bench: setup
	$(BIN)/python benchmarks/oracles.py

setup:
	@$(PYTHON) tools/set_up.py
