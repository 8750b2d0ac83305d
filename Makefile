PYTHON ?= python3
# Where torch comes from, if not PyPI; see docs/gpu.md.
TORCH_INDEX ?=
BIN := .venv/bin
READY := .venv/.ready
PEER := .venv/auto-circuit
QUICK := tests/laws tests/data tests/test_layers.py \
	tests/verdicts/test_judging.py tests/engine/test_alignment.py tests/engine/test_requests.py \
	$(addprefix tests/experiments/test_,experiments.py values.py edited_models.py attribution.py circuits.py)

.PHONY: verify test quick lint ioi examples benchmark benchmark-circuits gpu-check estimate survey

# The study, on a real model.
verify: $(READY)
	$(BIN)/pytest

# A second suite, with published answers: Wang et al. 2022 on GPT-2.
ioi: $(READY)
	$(BIN)/pytest examples/ioi

# The other suites, on small models. Each is a project of its own, with its own pytest.ini.
examples: $(READY)
	$(BIN)/pytest examples/npz
	$(BIN)/pytest examples/greater_than
	$(BIN)/pytest examples/induction
	$(BIN)/pytest examples/gender
	$(BIN)/pytest examples/illusion
	$(BIN)/pytest examples/self_repair
	$(BIN)/pytest examples/steering

# The library's own tests.
test: $(READY)
	$(BIN)/pytest tests -rfEs -n2 --dist=loadfile --no-loadscope-reorder

# Before each commit: lint, the laws, and the quickest tests of data and experiments.
quick: lint
	$(BIN)/pytest -q -n2 --dist=worksteal $(QUICK)

# The fast engine against its peers. Run nothing else meanwhile.
benchmark: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[benchmark]"
	$(BIN)/python -m benchmarks.side_by_side
	$(BIN)/python -m benchmarks.surprisal
	$(BIN)/python -m benchmarks.screening
	$(BIN)/python -m benchmarks.breadth
	$(BIN)/python -m benchmarks.cells

# find_circuit beside auto-circuit, which needs an older TransformerLens and so its own environment;
# and the study's route.
benchmark-circuits: $(READY)
	test -x $(PEER)/bin/pip || $(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet $$(grep ^torch== constraints.txt) auto-circuit==1.0.1 "transformer-lens<3" "transformers<5" "pyarrow<22"
	$(BIN)/python -m benchmarks.circuits --auto-circuit=$(PEER)/bin/python
	$(BIN)/python -m benchmarks.study_route

# The tests, the study and timings on a GPU. It takes the Python at hand, and installs nothing.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu

# What gemma-3-27b would cost on an H100, counted without a GPU.
estimate: $(READY)
	$(BIN)/python -m benchmarks.estimate 27b

# Every causal family of transformers, as a tiny random model. It rewrites the tables of its report.
survey: $(READY)
	$(BIN)/python -m benchmarks.families.survey --table=reports/families.md

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	test -z "$(TORCH_INDEX)" || $(BIN)/pip install --quiet --index-url "$(TORCH_INDEX)" $$(grep ^torch== constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
