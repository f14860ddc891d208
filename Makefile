# PYTHON is the interpreter whose torch, Triton and AITER are to be used, if it has them.
PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
# The tests for everyday work: the oracles, the tape, the tracer, the emulator and the run loop.
QUICK := $(addprefix tests/,oracles emulator checks diagnosis schema store execution dispatch \
	formula/test_definitions.py formula/test_evaluation.py matching/test_operators.py matching/test_probes.py \
	running/test_cases.py running/test_jobs.py running/test_unchecked.py)
# pytest is given its config by name, or it would look for one beside any path in ARGS.

.PHONY: check test quick lint bench setup

check: setup
	$(BIN)/python -m pytest -c pyproject.toml -m contract tests/contracts $(ARGS)

# Threads of torch and of BLAS would spin against those of the other processes.
test quick: export OMP_NUM_THREADS = 1
test: setup
	$(BIN)/python -m pytest -c pyproject.toml -n $(JOBS) --dist worksteal $(ARGS)

quick: setup
	$(BIN)/python -m pytest -c pyproject.toml -n $(JOBS) --dist worksteal $(QUICK) $(ARGS)

lint: setup
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy src
	$(BIN)/python -c 'from importlinter.cli import lint_imports_command as main; main()'

bench: setup
	$(BIN)/python benchmarks/oracles.py
	$(BIN)/python benchmarks/emulator.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/campaigns.py
	$(BIN)/python benchmarks/report.py

setup:
	@$(PYTHON) tools/set_up.py
	@$(BIN)/python -m compileall -q src kernels oracles fixtures  # for the many processes that import them
