PYTHON ?= python3
BIN := .venv/bin

.PHONY: run demo test lint bench

run: .venv/run-ready
	$(BIN)/python train_harmonizer.py --out_dir=out/first-run
	@echo
	@echo "Open out/first-run/preview.png: each row ends with the result and the truth."
	@echo "Next, see all five shipped models at work: make demo"

demo: .venv/run-ready
	$(BIN)/python demo.py

# Three workers keep two cores busy while a test waits for its ranks.
test: .venv/dev-ready
	$(BIN)/python -m pytest -n 3 --dist worksteal

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev-ready
	$(BIN)/python bench.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run-ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[video]"
	touch $@

.venv/dev-ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
