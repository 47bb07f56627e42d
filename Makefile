PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
READY := $(VENV)/.ready-$(shell cat $(CONSTRAINTS) pyproject.toml | cksum | cut -d' ' -f1)
FIVE := lora-transposed-linear zero1-checkpoint clone-before-move int8-backward optimizer-reload

.PHONY: run test lint

run: $(READY)  ## Catch the five upstream faults and clear their fixes
	$(BIN)/memleak run $(FIVE) --json reports/run.json --html reports/run.html

test: $(READY)  ## Run the tests
	$(BIN)/pytest -n 2 $(ARGS)

lint: $(READY)  ## Run ruff on everything and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY):
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable '.[dev]'
	rm -f $(VENV)/.ready-*
	touch $@
