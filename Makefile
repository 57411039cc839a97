PYTHON ?= python3
BIN := .venv/bin
TEST_MARKERS := not slow

.PHONY: setup demo test test-slow lint bench reference

setup: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/reelqa demo

# With more threads than cores, torch spins in its small operations. Many tests start processes,
# which would each compile the package if PYTHONDONTWRITEBYTECODE is set.
test: setup
	$(BIN)/python -m compileall -q reelqa benchmarks
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "$(TEST_MARKERS)"

test-slow:
	$(MAKE) test TEST_MARKERS=slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks

reference: setup
	$(BIN)/python docs/make_reference.py
