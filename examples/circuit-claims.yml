# A GitHub workflow for a suite of your own: copy it to .github/workflows/, and set MODEL.
# Run it once with "record", and commit the baselines that it uploads. Later runs then check drift.
# For a training run, MODEL is the Trainer's folder, and BASELINE the model that it started from.
name: Circuit claims

# Never on a pull request, which could run a stranger's code on your runner.
on:
  workflow_dispatch:
    inputs:
      record:
        description: Record the baselines, and upload them
        type: boolean
        default: false
      pull_request:
        description: The number of a pull request to post the summary on
        type: string
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

jobs:
  claims:
    runs-on: [self-hosted, linux, gpu] # or ubuntu-latest, with DEVICE: cpu
    timeout-minutes: 120
    env:
      MODEL: openai-community/gpt2
      BASELINE: ""
      DEVICE: cuda
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # Your requirements.txt names gps-metrics, at a fixed version or commit.
      - run: python -m venv .venv && .venv/bin/pip install --requirement requirements.txt
      - name: Fetch the models that earlier runs finished
        uses: actions/cache/restore@v5
        with:
          path: report/finished
          key: circuit-claims-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: circuit-claims-
      - name: Run the claims
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          RECORD: ${{ inputs.record && '1' || '' }}
        # With the folder named, it is an error if no baselines have been committed.
        run: |
          if [ -n "$RECORD" ]; then
            flags=(--circuit-model="${BASELINE:-$MODEL}" --snapshot-update)
          else
            flags=(--circuit-model="$MODEL" --circuit-resume ${BASELINE:+--circuit-baseline="$BASELINE"})
          fi
          .venv/bin/python -m gps_metrics.preflight --device="$DEVICE" "$MODEL"
          .venv/bin/pytest "${flags[@]}" --circuit-device="$DEVICE" --circuit-report=report \
            --circuit-baseline-dir=baselines
      - name: Keep them for the next run, even if this one is red or cancelled
        if: ${{ always() && hashFiles('report/finished/*') != '' }}
        uses: actions/cache/save@v5
        with:
          path: report/finished
          key: circuit-claims-${{ github.run_id }}-${{ github.run_attempt }}
      - name: Show the summary
        if: ${{ always() && hashFiles('report/summary.md') != '' }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ always() }}
        with:
          name: report
          path: report
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() && inputs.record }}
        with:
          name: baselines
          path: baselines
          if-no-files-found: error

  # A job of its own, so that the suite's code never has a token that can write.
  comment:
    needs: claims
    if: ${{ !cancelled() && inputs.pull_request }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: report
      - name: Post the summary
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ inputs.pull_request }}
        # A comment holds 65,536 characters.
        run: head -c 60000 summary.md | gh pr comment "$NUMBER" --repo "$GITHUB_REPOSITORY" --body-file -
