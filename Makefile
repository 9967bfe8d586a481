PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint bench

run: .venv/run-ready
	$(BIN)/python train_harmonizer.py --out_dir=out/first-run
	@echo
	@echo "Open out/first-run/preview.png: each row ends with the result and the truth."
	@echo "Next, try the shipped weights on a picture of your own:"
	@echo "  $(BIN)/python train_harmonizer.py --mode=predict --ckpt=pretrained --input=cutout.png --background=room.jpg --output=result"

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
