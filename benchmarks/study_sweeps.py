"""The study's sweeps on a Gemma-3 of a published shape, with random weights."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from benchmarks.random_gemma import word_tokenizer
from gps_metrics import (
    Head,
    Inconclusive,
    Measurement,
    Model,
    Pair,
    ResidPost,
    load_model,
    site_means,
    sweep,
    sweep_ablations,
    sweep_attention,
)
from gps_metrics.data.inputs.pairs import Side
from gps_metrics.data.sites import Site
from gps_metrics.experiments.controls import mediation, random_heads, random_vectors
from gps_metrics.experiments.harness.values.kinds import OTHER
from gps_metrics.garden_path.curves import DIRECTIONS, choose_top_heads
from gps_metrics.garden_path.positions import POSITIONS
from gps_metrics.garden_path.prompts import Prompts, Sentence
from gps_metrics.garden_path.screening import Screening, score_controls
from gps_metrics.garden_path.stimuli import SPLITS, Stimuli
from gps_metrics.loading.hardware import choose_device, choose_dtype
from gps_metrics.loading.placement import place, skeleton_of

STIMULI = Path(__file__).parents[1] / "fixtures" / "english"
SENTENCES: tuple[Sentence, ...] = ("garden_path", "clear", "twin")
# F17 patches, from the clear sentence, the heads that recover 2%. In SmolLM2-1.7B they are this
# many.
ACTIVE_HEADS = 15


class Cell(NamedTuple):
    """One measurement of a sweep, and how to redo it."""

    measured: Measurement
    pairs: list[Pair]
    sites: list[Site]
    donor: Side | None = "clean"
    into: Side = "corrupted"


def random_model(config: Any, stimuli: Stimuli, device: str | None, dtype: str | None) -> Model:
    target = choose_device(device)
    precision = choose_dtype(dtype, target)
    place("This shape", skeleton_of(config, precision), [target])
    torch.manual_seed(0)
    with target:
        # With the kernel that `load_model` gives a checkpoint.
        module = AutoModelForCausalLM.from_config(
            config, dtype=precision, attn_implementation="eager"
        )
    return load_model(module, tokenizer_for(stimuli))


def tokenizer_for(stimuli: Stimuli) -> Any:
    """It has a token for each word of the study's prompts."""
    texts = [stimuli.study.answers.verb, stimuli.study.answers.noun]
    for prompts in (Prompts(stimuli, phrasing) for phrasing in stimuli.study.phrasings):
        texts += [pair.clean for pair in prompts.controls(stimuli.controls)]
        texts += [
            pair.clean for sentence in SENTENCES for pair in prompts.pairs(stimuli.items, sentence)
        ]
    return word_tokenizer(texts)


@contextmanager
def timed(label: str) -> Iterator[None]:
    """Every sweep ends by reading its results, and so waits for a GPU by itself."""
    start = time.perf_counter()
    yield
    print(f"{label:<58}{time.perf_counter() - start:8.1f} s", flush=True)


def run_sweeps(model: Model, stimuli: Stimuli) -> list[Cell]:
    """The study's work on the first items of each split, in logits, since random weights leave no
    gap to divide by.
    """
    phrasings = [Prompts(stimuli, phrasing) for phrasing in stimuli.study.phrasings]
    sample = {
        split: stimuli.split(split)[: getattr(stimuli.study.sample, split)] for split in SPLITS
    }
    prompts, cells = phrasings[0], []
    dev, holdout = (prompts.pairs(sample[split]) for split in SPLITS)

    with timed(f"gate and screening: {len(stimuli.controls)} controls, {len(stimuli.items)} items"):
        for each in phrasings:
            score_controls(model, each, stimuli.controls)
        Screening(model, stimuli)

    for split, direction in [("dev", "restore"), ("dev", "break"), ("holdout", "restore")]:
        pairs, into = prompts.pairs(sample[split]), DIRECTIONS[direction]
        sites = [layer.at(position) for position in POSITIONS for layer in model.layers]
        with timed(f"curves, {split}, {direction}: {len(sites)} sites, {len(pairs)} pairs"):
            shifts = sweep(model, pairs, sites, into=into, unit="logits")
        for position in ("disambiguating", "quoted", "last"):
            site = max(
                (site for site in sites if site.position == position),
                key=lambda site: shifts[site].largest,
            )
            cells.append(Cell(shifts[site], pairs, [site], OTHER[into], into))

    # The post's layers 20-32 of 62, at this depth.
    layers = range(round(20 / 62 * model.n_layers), round(33 / 62 * model.n_layers))
    band = [head for head in model.heads if head.layer in layers]
    with timed(f"heads of layers {layers[0]}-{layers[-1]}: {len(band)} heads, {len(dev)} pairs"):
        shifts = sweep(model, dev, [*band, tuple(band)], at="quoted", unit="logits")
        sweep(
            model,
            prompts.pairs(sample["dev"], "clear"),
            band[:ACTIVE_HEADS],
            at="quoted",
            unit="logits",
        )
    top = choose_top_heads({head: shifts[head] for head in band})
    cells += [
        Cell(shifts[top[0]], dev, at_quoted(top[:1])),
        Cell(shifts[tuple(band)], dev, at_quoted(band)),
    ]

    groups = [tuple(top), *random_heads(band, like=top)]
    with timed("top 4, random heads and vectors, attention, mediation"):
        for each in phrasings:
            sweep(model, each.pairs(sample["holdout"]), groups, at="quoted", unit="logits")
            with suppress(Inconclusive):  # raised when dividing, after all the work
                random_vectors(model, each.pairs(sample["holdout"]), top, at="quoted")
        sweep_attention(model, dev + holdout, top, query="quoted", key="disambiguating")
        with suppress(Inconclusive):
            mediation(
                model,
                holdout,
                ResidPost(layers[0] - 1).at("disambiguating"),
                through=groups,
                at="quoted",
            )

    with timed("ablation: zero and mean, three kinds of sentence"):
        means = site_means(model, dev, [head for group in groups for head in group], at="quoted")
        for pairs in (prompts.pairs(sample["holdout"], sentence) for sentence in SENTENCES):
            sweep_ablations(model, pairs, groups, at="quoted", to=means)
            zeroed = sweep_ablations(model, pairs, groups, at="quoted", to="zero")
            cells.append(Cell(zeroed[groups[0]], pairs, at_quoted(top), None, "clean"))
    return cells


def at_quoted(heads: list[Head]) -> list[Site]:
    return [head.at("quoted") for head in heads]
