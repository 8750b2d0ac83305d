"""The work that is timed on a model with random weights, each with its check by plain hooks."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from transformers import GPT2Config

from benchmarks.meters import ROUNDING, timed
from benchmarks.peers.common import Prompts as PeersPrompts
from benchmarks.peers.with_lens import WithLens
from benchmarks.plain_passes import plain_shift
from benchmarks.random_gemma import TINY, gemma_config, word_tokenizer
from benchmarks.study_sweeps import Cell, random_model, run_sweeps
from benchmarks.workloads import spread
from examples.ioi.ioi_prompts import ioi_pairs
from gps_metrics import (
    Circuit,
    Head,
    Measurement,
    Model,
    Pair,
    ablate,
    blame,
    find_circuit,
    generate,
    kl_from_clean,
    load_model,
    logit_diff,
    surprisal_by_word,
    sweep,
    sweep_paths,
)
from gps_metrics.data.sites import Site
from gps_metrics.engine.backend import Backend
from gps_metrics.engine.executors.passes import plain_logits
from gps_metrics.engine.numerics.settings import measuring
from gps_metrics.engine.weights.hybrids import sharing_weights
from gps_metrics.engine.weights.random_weights import randomise
from gps_metrics.experiments.circuits import descent
from gps_metrics.garden_path.prompts import Prompts
from gps_metrics.garden_path.stimuli import Stimuli

_LENS_SITES = 8  # TransformerLens costs the same at every site
_NEW_TOKENS = 20
_FEW_STEPS, _FEW_PAIRS, _ALL_STEPS = 4, 4, 160
_PATH_PAIRS = 5000


@dataclass
class Agreement:
    """Of the library's values with those of plain passes, in logits or nats.

    `required` says of each further condition whether it is met. `facts` go into the record.
    """

    found: Sequence[float]
    expected: Sequence[float]
    bound: float
    required: dict[str, bool] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def error(self) -> float:
        """torch's `max` passes a NaN on, where the built-in may not."""
        errors = [abs(a - b) for a, b in zip(self.found, self.expected, strict=True)]
        return float(torch.tensor(errors).max())

    @property
    def size(self) -> float:
        return max(map(abs, self.expected))

    @property
    def unmet(self) -> list[str]:
        conditions = {
            "it agrees with plain hooks": self.error <= self.bound,
            # Or else a library that gave 0 for everything would agree.
            "some value is larger than the bound": self.size > self.bound,
        }
        return [name for name, is_met in (conditions | self.required).items() if not is_met]

    @property
    def holds(self) -> bool:
        return not self.unmet


class Workload(NamedTuple):
    """`run` is timed. `check` gets what it gave, and the seconds that it took.

    One that `is_long` is run only once.
    """

    run: Callable[[], Any]
    check: Callable[[Any, float], Agreement]
    is_long: bool = False


def model_for(name: str, shape: str, stimuli: Stimuli, device: str) -> Model:
    """The one that a workload runs on."""
    if name != "direct_paths":
        return random_model(gemma_config(shape), stimuli, device, "bfloat16")
    config = (
        GPT2Config(n_layer=2, n_embd=48, initializer_range=0.3) if shape == TINY else GPT2Config()
    )
    texts = (f"{p.clean} {p.corrupted}{p.answer}{p.foil}" for p in ioi_pairs(_PATH_PAIRS))
    return load_model(
        random_model(config, stimuli, device, "float32").module, word_tokenizer(texts)
    )


def sweeps(model: Model, stimuli: Stimuli) -> Workload:
    """All of the study's."""
    run = partial(run_sweeps, model, stimuli)
    return Workload(run, lambda cells, _: _of_cells(model, cells, _dev(stimuli)))


def heads(model: Model, stimuli: Stimuli) -> Workload:
    """Every head at the quoted word, and then a few of them by TransformerLens."""
    pairs, sites = _dev(stimuli), _heads_at_quoted(model)

    @torch.no_grad()
    def check(swept: Any, seconds: float) -> Agreement:
        strongest = sorted(sites, key=lambda site: swept[site].largest)[-4:]
        cells = [Cell(swept[site], pairs, [site]) for site in strongest]
        agreement = _of_cells(model, cells, pairs)

        peer = WithLens(model.module, PeersPrompts.of(model, pairs))
        preparing, _ = timed(partial(peer.prepare, sites))
        of_peer = peer.shifts(strongest).cpu()  # which also warms it up
        ours = torch.tensor([list(swept[site].by_item.values()) for site in strongest])
        sampling, _ = timed(lambda: peer.shifts(spread(_LENS_SITES, sites)).cpu())
        seconds_of_peer = preparing + sampling / _LENS_SITES * len(sites)
        difference = float((of_peer - ours).abs().max())
        agreement.required["it agrees with TransformerLens"] = difference <= agreement.bound
        agreement.facts |= {
            "cells": len(sites) * len(pairs),
            "seconds_of_transformer_lens": seconds_of_peer,
            "times_faster": seconds_of_peer / seconds,
            "largest_difference_from_transformer_lens": difference,
        }
        return agreement

    return Workload(partial(sweep, model, pairs, sites, unit="logits"), check)


def screened(model: Model, stimuli: Stimuli) -> Workload:
    """The top 4 of those heads, by gradients."""
    pairs = _dev(stimuli)

    def check(swept: Any, _: float) -> Agreement:
        cells = [Cell(each, pairs, [site]) for site, each in swept.items()]
        agreement = _of_cells(model, cells, pairs, top=2)
        agreement.facts["method"] = next(iter(swept.values())).method
        return agreement

    run = partial(sweep, model, pairs, _heads_at_quoted(model), unit="logits", top=4)
    return Workload(run, check)


def direct_paths(model: Model, _: Stimuli) -> Workload:
    """From each head of a GPT-2 to its output, on indirect-object prompts."""
    pairs = ioi_pairs(_PATH_PAIRS)

    def check(swept: Any, _: float) -> Agreement:
        found, expected = [], []
        for head, of_head in zip(model.heads, swept.values(), strict=True):
            by_pair = zip(of_head.by_item.values(), pairs, strict=True)
            measured, pair = max(by_pair, key=lambda entry: abs(entry[0]))
            found.append(measured)
            expected.append(_plain_direct_path(model, pair, head))
        facts = {"cells": len(model.heads) * len(pairs)}
        return Agreement(found, expected, ROUNDING[model.dtype], facts=facts)

    options: dict[str, Any] = {"at": "last", "unit": "logits", "direct": True}
    return Workload(partial(sweep_paths, model, pairs, model.heads, **options), check, is_long=True)


def surprisals(model: Model, stimuli: Stimuli) -> Workload:
    """Of every token of the study's garden-path prompts. The last prompt's are checked."""
    texts = [pair.clean for pair in Prompts(stimuli).pairs(stimuli.items)]

    def check(rows: Any, _: float) -> Agreement:
        tokens = model.tokenizer.encode(texts[-1])
        log_probs = _plain_logits(model, tokens[:-1], len(tokens) - 1).log_softmax(dim=1)
        by_token = -log_probs[range(len(log_probs)), tokens[1:]]
        words = [row for row in rows if row.item == rows[-1].item]
        by_word = by_token.tensor_split([word.context for word in words[1:]])
        # A token's mean in each word, so that one bound serves words of any length.
        found = [w.bits * math.log(2) / len(each) for w, each in zip(words, by_word, strict=True)]
        return Agreement(found, [float(each.mean()) for each in by_word], ROUNDING[model.dtype])

    return Workload(partial(surprisal_by_word, model, texts), check)


def generation(model: Model, stimuli: Stimuli) -> Workload:
    """Greedily, after the dev prompts. Each token must be a plain pass's likeliest, to rounding."""
    texts = [pair.clean for pair in _dev(stimuli)]
    # With tied random weights it would repeat its last token, whatever its cache held.
    unembedding = model.module.get_output_embeddings()
    unembedding.weight = torch.nn.Parameter(unembedding.weight.flip(1))

    def run() -> list[list[int]]:
        # The tokenizer has words for few of the tokens, so a text is left as their numbers.
        with mock.patch.object(Backend, "text_of", lambda _, tokens: json.dumps(tokens)):
            return list(map(json.loads, generate(model, texts, max_tokens=_NEW_TOKENS)))

    def check(written: list[list[int]], _: float) -> Agreement:
        found, expected = [], []
        for text, new in zip(texts, written, strict=True):
            logits = _plain_logits(model, model.tokenizer.encode(text) + new, len(new) + 1)[:-1]
            found += logits[range(len(new)), new].tolist()
            expected += logits.amax(dim=1).tolist()
        required = {"it keeps its batches and its cache": model.executors["generation"] is None}
        return Agreement(found, expected, ROUNDING[model.dtype], required)

    return Workload(run, check)


def blaming(model: Model, stimuli: Stimuli) -> Workload:
    """Against a version with one MLP 100 times as loud, which shares all the other weights."""
    pairs, culprit = _dev(stimuli), model.mlps[model.n_layers // 2]
    module = sharing_weights(model.module)
    gain = module.get_decoder().layers[culprit.layer].post_feedforward_layernorm.weight
    gain.data = gain.data + 99
    old, now = load_model(module, model.tokenizer), logit_diff(model, pairs)

    def distance(version: Model) -> Measurement:
        """With random weights a change has no common sign, and its mean would be noise."""
        shifts = (logit_diff(version, pairs) - now).by_item
        return Measurement({item: abs(shift) for item, shift in shifts.items()}, "logits")

    def check(blamed: Any, _: float) -> Agreement:
        expected = [-abs(_plain_score(model, pair) - _plain_score(old, pair)) for pair in pairs]
        required = {f"it names {culprit} alone": blamed.culprits == [culprit]}
        facts = {"evaluations": blamed.evaluations, "finding": str(blamed)}
        found = list(blamed.change.by_item.values())
        return Agreement(found, expected, ROUNDING[model.dtype], required, facts)

    return Workload(partial(blame, model, old, distance), check)


def search(model: Model, stimuli: Stimuli) -> Workload:
    """The proposal of 500 edges, and a few steps of descent. Each run must give the same."""
    pairs = _dev(stimuli)[:_FEW_PAIRS]
    circuits: list[Circuit] = []

    def check(*_: object) -> Agreement:
        agreement = _of_first_layers_edges(model, pairs)
        are_same = all((c, c.weights) == (circuits[0], circuits[0].weights) for c in circuits[1:])
        agreement.required["one seed gives one circuit, with the same weights"] = are_same
        return agreement

    return Workload(lambda: circuits.append(_searched(model, pairs, _FEW_STEPS)), check)


def whole_search(model: Model, stimuli: Stimuli) -> Workload:
    """Of 500 edges on all of dev, with all its steps."""
    run = partial(_searched, model, Prompts(stimuli).pairs(stimuli.split("dev")), _ALL_STEPS)
    pairs = _dev(stimuli)[:_FEW_PAIRS]
    return Workload(run, lambda *_: _of_first_layers_edges(model, pairs), is_long=True)


def null_weights(model: Model, stimuli: Stimuli) -> Workload:
    """What --circuit-null does to a model once it is loaded."""
    last_weight = model.module.get_decoder().layers[-1].mlp.down_proj.weight
    before = last_weight.detach().clone()

    def check(*_: object) -> Agreement:
        agreement = _of_cells(model, [], _dev(stimuli))
        agreement.required["the weights are new"] = not last_weight.equal(before)
        return agreement

    return Workload(partial(randomise, model.module, model.source, seed=0), check)


def _dev(stimuli: Stimuli) -> list[Pair]:
    return Prompts(stimuli).pairs(stimuli.split("dev")[: stimuli.study.sample.dev])


def _heads_at_quoted(model: Model) -> list[Site]:
    return [head.at("quoted") for head in model.heads]


def _of_cells(
    model: Model, cells: list[Cell], pairs: list[Pair], top: int | None = None
) -> Agreement:
    """Each cell is redone on its strongest pair, and so are loud ones on those `pairs`."""
    found, expected = [], []
    for cell in [*cells, *_loud_cells(model, pairs, top)]:
        by_pair = zip(cell.measured.by_item.values(), cell.pairs, strict=True)
        measured, pair = max(by_pair, key=lambda entry: abs(entry[0]))
        found.append(measured)
        expected.append(plain_shift(model, pair, cell.sites, cell.donor, cell.into))
    facts = {"found": found, "by_plain_hooks": expected}
    return Agreement(found, expected, ROUNDING[model.dtype], facts=facts)


def _searched(model: Model, pairs: list[Pair], steps: int) -> Circuit:
    """It takes all the steps, even if they do not help."""
    size = min(500, 10 * model.n_layers)
    with mock.patch.multiple(descent, _LEAST_GAIN=0, _NEGLIGIBLE_FAULT=0):
        # Random weights need not tell a pair's answers apart, and always tell its prompts.
        return find_circuit(model, pairs, edges=size, steps=steps, metric=kl_from_clean)


def _of_first_layers_edges(model: Model, pairs: list[Pair]) -> Agreement:
    """Plain hooks have no edges. But to keep those of that layer alone is to skip the others."""
    first_heads = [str(head) for head in model.heads if head.layer == 0]
    edges = [f"embed->{head}{kind}" for head in first_heads for kind in "qkv"]
    edges += [f"{source}->L0mlp_in" for source in ("embed", *first_heads)]
    edges += [f"{source}->output" for source in ("embed", *first_heads, "L0mlp")]
    found = ablate(model, pairs, keep=Circuit(edges), to="zero").by_item.values()
    intact = [_plain_score(model, pair) for pair in pairs]
    decoder = model.module.get_decoder()
    with mock.patch.object(decoder, "layers", decoder.layers[:1]):
        expected = [_plain_score(model, p) - was for p, was in zip(pairs, intact, strict=True)]
    return Agreement(list(found), expected, ROUNDING[model.dtype])


def _loud_cells(model: Model, pairs: list[Pair], top: int | None) -> list[Cell]:
    """With random weights, one head's effect may be below bfloat16's rounding. These are not.

    They come from the same call as the timed ones, on prompts that differ in their last token.
    """
    unlike = [Pair(p.clean, f"{p.corrupted}{p.foil}", p.answer, p.foil) for p in pairs]
    middle = model.layers[model.n_layers // 2]
    later_heads = tuple(head.at("last") for head in model.heads if head.layer >= middle.layer)
    groups = [(middle.at("last"),), (model.layers[0].at("last"),), later_heads]
    swept = sweep(model, unlike, groups, unit="logits", top=top)
    return [Cell(each, unlike, list(group)) for group, each in swept.items()]


def _plain_logits(model: Model, tokens: Sequence[int], n_last: int) -> Tensor:
    with measuring(model.module):
        return plain_logits(model.module, tuple(tokens), n_last)


def _plain_score(model: Model, pair: Pair) -> float:
    (logits,) = _plain_logits(model, model.tokenizer.encode(pair.clean), 1)
    answer, foil = model.tokenizer.convert_tokens_to_ids([pair.answer, pair.foil])
    return float(logits[answer] - logits[foil])


def _plain_direct_path(model: Model, pair: Pair, head: Head) -> float:
    """The shift if that head's clean output is in the corrupted prompt's last residual stream."""
    decoder, seen = model.module.transformer, []
    projection, norm = decoder.h[head.layer].attn.c_proj, decoder.ln_f

    def note(_: object, inputs: tuple[Tensor]) -> None:
        seen.append(inputs[0][0, -1])

    with projection.register_forward_pre_hook(note), norm.register_forward_pre_hook(note):
        for text in (pair.clean, pair.corrupted):
            _plain_logits(model, model.tokenizer.encode(text), 1)
    clean, _, corrupted, stream = seen
    change, weight = (
        x.chunk(model.n_heads)[head.head] for x in (clean - corrupted, projection.weight)
    )
    answer, foil = model.tokenizer.convert_tokens_to_ids([pair.answer, pair.foil])
    with measuring(model.module):
        before, after = model.module.lm_head(norm(torch.stack([stream, stream + change @ weight])))
    return float(after[answer] - after[foil] - (before[answer] - before[foil]))


WORKLOADS: dict[str, Callable[[Model, Stimuli], Workload]] = {
    "sweeps": sweeps,
    "heads": heads,
    "screened": screened,
    "direct_paths": direct_paths,
    "surprisal": surprisals,
    "generation": generation,
    "blame": blaming,
    "search": search,
    "whole_search": whole_search,
    "null_weights": null_weights,
}
