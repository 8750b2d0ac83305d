PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: verify test lint

# The study. Pass options as in: make verify ARGS="--circuit-model=openai-community/gpt2"
verify: $(READY)
	$(BIN)/pytest $(ARGS)

# The library's own tests.
test: $(READY)
	$(BIN)/pytest tests $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
