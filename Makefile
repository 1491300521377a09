PYTHON ?= python3
BIN := .venv/bin
# An hour, whatever the environment says: a timeout of weeks overflows in httpcore2, and fails the downloads.
PYTEST := HF_HUB_ETAG_TIMEOUT=3600 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -rs

.PHONY: install demo test test-slow test-all lint

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/r2t demo

test: install
	$(PYTEST) -m 'not slow'

test-slow: install
	$(PYTEST) -m slow

test-all: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
