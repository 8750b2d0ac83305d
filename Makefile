PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: verify test lint

# The study, and then its findings on the follow-up prompts (docs/claims.md says why there are two sets).
verify: $(READY)
	$(BIN)/pytest
	$(BIN)/pytest --gps-stimuli=fixtures/english-2 -m finding

# The library's own tests.
test: $(READY)
	$(BIN)/pytest tests

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
