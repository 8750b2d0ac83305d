PYTHON ?= python3
# Where torch comes from, if not PyPI; see docs/gpu.md.
TORCH_INDEX ?=
BIN := .venv/bin
READY := .venv/.ready

.PHONY: verify test lint ioi examples benchmark survey

# The study, on a real model.
verify: $(READY)
	$(BIN)/pytest

# A second suite, with published answers: Wang et al. 2022 on GPT-2.
ioi: $(READY)
	$(BIN)/pytest examples/ioi

# The other suites on GPT-2. Each is a project of its own, with its own pytest.ini.
examples: $(READY)
	$(BIN)/pytest examples/npz

# The library's own tests.
test: $(READY)
	$(BIN)/pytest tests -rfEs -n2 --dist=loadfile

# The fast engine against its peers. Run nothing else meanwhile.
benchmark: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[benchmark]"
	$(BIN)/python -m benchmarks.side_by_side
	$(BIN)/python -m benchmarks.surprisal

# Every causal family of transformers, as a tiny random model. It rewrites the tables in the docs.
survey: $(READY)
	$(BIN)/python -m benchmarks.families.survey --table=docs/families.md

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	test -z "$(TORCH_INDEX)" || $(BIN)/pip install --quiet --index-url "$(TORCH_INDEX)" $$(grep ^torch== constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
