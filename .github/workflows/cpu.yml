name: CPU checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    name: make ${{ matrix.targets }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        targets: [lint test ioi examples, verify]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Cache the models
        uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ matrix.targets }}-${{ hashFiles('fixtures/options.py') }}
      - name: Install torch without gigabytes of CUDA
        run: |
          python -m venv .venv
          pipx run uv pip install --python .venv --torch-backend=cpu --constraint constraints.txt torch
      - name: Lint the workflows
        if: matrix.targets != 'verify'
        uses: docker://rhysd/actionlint:1.7.12
      - run: make ${{ matrix.targets }}
        env:
          # A private repository's runner has 8 GB, too little for the model in float32.
          PYTEST_ADDOPTS: ${{ matrix.targets == 'verify' && '--circuit-dtype=bfloat16' || '' }}
      - name: Show the summaries
        if: ${{ !cancelled() && matrix.targets == 'verify' }}
        run: cat reports/2*/summary.md >> "$GITHUB_STEP_SUMMARY"
