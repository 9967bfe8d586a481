PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint bench

run: .venv/run-ready
	$(BIN)/python train_harmonizer.py

test: .venv/dev-ready
	$(BIN)/python -m pytest -n 2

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
