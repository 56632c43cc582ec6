PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --disable-pip-version-check $(PIP_FLAGS)

.PHONY: demo test lint generated

demo: $(VENV)/.installed
	$(BIN)/headrace demo

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest --numprocesses auto --dist worksteal

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

generated: $(VENV)/.installed-lint
	$(BIN)/python scripts/make_catalogue.py | $(BIN)/ruff format - > $(VENV)/catalogue.py
	mv $(VENV)/catalogue.py dscl/headrace_dscl/expressions/catalogue.py
	$(BIN)/python scripts/make_reference.py > docs/reference/elements.md

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

.PRECIOUS: $(VENV)/.installed-%
$(VENV)/.installed-%: $(VENV)/.installed
	$(PIP) --editable '.[$*]'
	touch $@
