"""The sentences, and for each experiment our call beside the plain one."""

import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import gps_metrics as gm
from benchmarks.breadth import plain as ways
from benchmarks.breadth.plain import Plain, Texts
from gps_metrics.data.results.circuits import SearchRecord

_WORDS = {
    "who": "Anna,Nobody,My aunt,Our guide,Somebody,Peter,Her old friend,They,A visitor,We,Mary,You",
    "said": "said,heard,will soon notice,wrote in a letter,knew,had always believed,forgot",
    "noun": "farmer,book,window,doctor,letter,horse,painting,teacher,bridge,student,song,car",
    "where": "near,behind,in front of,next to,far away from,on the other side of",
}
_PLACES = ["door", "old church", "river", "big red house", "station", "garden wall"]
ONE_HEAD = "L1H1@last"
_CLAIM = """
from gps_metrics import Pair, patch

def test_one_claim(circuit_model, claim):
    shift = patch(circuit_model, [Pair(*each) for each in {pairs}], {site!r}, unit="logits")
    print("shift:", shift.value)
    assert claim(shift) >= -100
"""
_END_OF_SCRIPT = """
print("shift:", float(Plain({source!r}).mean(patch, {texts}, [[{site!r}]])))
"""


def sentences(count: int, seed: int = 0) -> Texts:
    """Plural and singular prompts of 8 to 19 words, which part somewhere in the middle."""
    every = list(product(*(words.split(",") for words in _WORDS.values()), _PLACES))
    return [
        (
            f"{who} {said} that the {noun}s {at} the {it}",
            f"{who} {said} that the {noun} {at} the {it}",
        )
        for who, said, noun, at, it in random.Random(seed).sample(every, count)
    ]


def as_pairs(texts: Texts) -> list[gm.Pair]:
    return [gm.Pair(*both, ways.ANSWER, ways.FOIL) for both in texts]


def one_text(texts: Texts) -> Texts:
    """For what reads a single prompt: one that grows with their number."""
    some = texts[: max(1, len(texts) // 20)]
    text = " and ".join(clean for clean, _ in some)
    return [(text, text)]


@dataclass(frozen=True)
class Row:
    """`name` starts with the experiment's. Each way gives numbers, or results that stand for some.

    With `same_answer=False`, the plain way only makes the same passes. With a `scale`, it stops
    after the first few sites, and its time is multiplied by that. With `reads_one_text`, both
    are given `one_text` in place of the pairs.
    """

    name: str
    ours: Callable[[list[gm.Pair]], Any]
    plain: Callable[[Texts], Any]
    same_answer: bool = True
    scale: float = 1
    reads_one_text: bool = False

    @property
    def experiment(self) -> str:
        return _first_word(self.name)


def _first_word(name: str) -> str:
    return name.split()[0].rstrip(",")


def every_row(model: gm.Model, source: str) -> list[Row]:
    plain = Plain(source)
    eager = Plain(source, attn_implementation="eager")  # the only one that gives its patterns
    return [
        *_looking(model, plain),
        *_attention(model, eager),
        *_texts(model, plain),
        *_intervening(model, plain),
        *_directions(model, plain),
        *_circuits(model, plain),
        _divergence(model, plain, source),
        _blame(model, plain),
        _one_claim(source),
    ]


def _looking(model: gm.Model, plain: Plain) -> Iterator[Row]:
    layers = plain.each_layers("resid@last")
    yield Row("logit_diff", partial(gm.logit_diff, model), partial(plain.mean, ways.logit_diff))
    yield Row(
        "score of prob_diff",
        partial(gm.score, model, metric=gm.prob_diff),
        partial(plain.mean, ways.prob_diff),
    )
    yield Row(
        "top_tokens",
        lambda pairs: [tokens.probabilities for tokens in gm.top_tokens(model, pairs)],
        partial(plain.each, ways.top_probabilities),
    )
    yield Row(
        "activations of every layer",
        lambda pairs: torch.stack(list(gm.activations(model, pairs, layers).values()), dim=1),
        lambda texts: plain.each(ways.activations, texts, layers),
    )
    yield Row(
        "site_means of every layer",
        partial(gm.site_means, model, sites=layers),
        lambda texts: plain.mean(ways.both_activations, texts, layers).mean(dim=0),
    )
    yield Row("logit_lens", partial(gm.logit_lens, model), partial(plain.mean, ways.lens))
    yield Row(
        "logit_lens at each token of one text",
        lambda pairs: gm.logit_lens(model, [pairs[0].clean], at="each"),
        partial(plain.mean, ways.lens_at_each),
        reads_one_text=True,
    )
    yield Row(
        "direct_effects of every head",
        partial(gm.direct_effects, model, sites=model.heads),
        partial(plain.mean, ways.direct_effects),
    )


def _attention(model: gm.Model, plain: Plain) -> Iterator[Row]:
    head = model.heads[-1]
    yield Row(
        "attention",
        partial(gm.attention, model, head=head, query="last", key="first_difference"),
        lambda texts: plain.mean(ways.attention, texts, head.layer, head.head),
    )
    of_every_head = partial(gm.sweep_attention, model, heads=model.heads)
    yield Row(
        "sweep_attention of every head",
        partial(of_every_head, query="last", key="first_difference"),
        partial(plain.mean, ways.attention_of_all),
    )
    yield Row(
        "sweep_attention from each token to the one before",
        partial(of_every_head, query="all", key="query-1"),
        partial(plain.mean, ways.attention_to_previous),
    )
    yield Row(
        "attention_pattern of one text",
        lambda pairs: gm.attention_pattern(model, pairs[0], head).weights,
        lambda texts: plain.each(ways.pattern, texts, head.layer, head.head),
        reads_one_text=True,
    )
    yield Row(
        "attention_by_word of one text",
        lambda pairs: gm.attention_by_word(model, pairs[0], [head], query="last")[1],
        lambda texts: plain.each(ways.attention_by_word, texts, head.layer, head.head),
        reads_one_text=True,
    )


def _texts(model: gm.Model, plain: Plain) -> Iterator[Row]:
    spaces = torch.zeros(plain.unembedding.out_features)
    spaces[[n for token, n in plain.tokenizer.get_vocab().items() if token[0] in ways.SPACES]] = 1
    yield Row("surprisal", partial(gm.surprisal, model), partial(plain.mean, ways.surprisal))
    yield Row(
        "surprisal_by_word",
        lambda pairs: [word.bits for word in gm.surprisal_by_word(model, pairs)],
        partial(plain.each, ways.surprisal_by_word),
    )
    yield Row(
        "surprisal_by_word of whole words",
        partial(gm.surprisal_by_word, model, whole_word=True),
        lambda texts: plain.each(ways.surprisal_by_word, texts, spaces),
        same_answer=False,
    )
    yield Row(
        "suite_accuracy",
        lambda pairs: gm.suite_accuracy(model, pairs).share,
        partial(plain.mean, ways.prefers_clean),
    )
    yield Row(
        "generate 5 tokens",
        partial(gm.generate, model, max_tokens=5),
        lambda texts: plain.each(ways.generate, texts, 5),
    )


def _intervening(model: gm.Model, plain: Plain) -> Iterator[Row]:
    heads, all_heads = [f"{head}@last" for head in model.heads], plain.each_layers("heads@last")
    three = heads[len(heads) // 2 :: model.n_heads + 1][:3]
    one_a_layer, noun = heads[:: model.n_heads], "L0resid@first_difference"
    sample = [[head] for head in heads[:2]]

    def by_patch(groups: Sequence[ways.Sites], held: ways.Sites = ()) -> Callable[[Texts], Tensor]:
        return lambda texts: plain.mean(ways.patch, texts, groups, held)

    def mediation(texts: Texts) -> Tensor:
        effects = plain.mean(ways.mediation, texts, noun, three[:2])
        return 1 - effects[1:] / effects[0]

    def by_head(texts: Texts) -> Tensor:
        return plain.mean(ways.attribute, texts, all_heads).view(len(heads), -1).sum(dim=1)

    in_logits: dict[str, Any] = {"unit": "logits"}
    yield Row(
        "patch 3 heads", partial(gm.patch, model, sites=three, **in_logits), by_patch([three])
    )
    yield Row(
        "sweep every head",
        partial(gm.sweep, model, sites=heads, **in_logits),
        by_patch(sample),
        scale=(2 + len(heads)) / (2 + len(sample)),
    )
    yield Row(
        "ablate 3 heads",
        partial(gm.ablate, model, sites=three),
        lambda texts: plain.mean(ways.ablate, texts, [three]),
    )
    yield Row(
        "sweep_ablations of every head",
        partial(gm.sweep_ablations, model, sites=heads),
        lambda texts: plain.mean(ways.ablate, texts, sample),
        scale=(1 + len(heads)) / (1 + len(sample)),
    )
    yield Row(
        "path_patch from 3 heads",
        partial(gm.path_patch, model, senders=three, **in_logits),
        by_patch([three], all_heads),
    )
    yield Row(
        "sweep_paths from a head in each layer",
        partial(gm.sweep_paths, model, senders=one_a_layer, **in_logits),
        by_patch(sample[:1], all_heads),
        scale=(2 + len(one_a_layer)) / 3,
    )
    yield Row(
        "attribute to every head", partial(gm.attribute, model, sites=heads, **in_logits), by_head
    )
    width = max(plain.parts[0, "neurons"].weight.shape)
    neurons = [gm.Neuron(layer, n) for layer in range(model.n_layers) for n in range(width)]
    yield Row(
        "attribute to every neuron",
        partial(gm.attribute, model, sites=neurons, at="last", **in_logits),
        lambda texts: plain.mean(ways.attribute, texts, plain.each_layers("neurons@last")),
    )
    yield Row(
        "mediation through 2 heads",
        partial(gm.mediation, model, sites=noun, through=three[:2]),
        mediation,
    )
    yield Row(
        "random_vectors, 2 draws",
        partial(gm.random_vectors, model, sites=noun, draws=2),
        lambda texts: plain.mean(ways.random_vectors, texts, noun, 2),
        same_answer=False,
    )


def _directions(model: gm.Model, plain: Plain) -> Iterator[Row]:
    site, dev = f"L{model.n_layers // 2}resid@last", sentences(8, seed=1)
    find = partial(gm.find_direction, model, site=site)

    def classes(texts: Texts) -> Tensor:
        return torch.stack(plain.each(ways.both_activations, texts, [site]))[:, :, 0]

    def difference_of_means(texts: Texts) -> Tensor:
        plural, singular = classes(texts).mean(dim=0)
        return plural - singular

    found, vector = find(as_pairs(dev), method="mean"), difference_of_means(dev)
    threshold = (classes(dev) @ vector).mean()

    def accuracy(texts: Texts) -> Tensor:
        plural, singular = (classes(texts) @ vector - threshold).T
        return ((plural > 0) & (singular < 0)).float().mean()

    yield Row(
        "find_direction by means",
        lambda pairs: find(pairs, method="mean").vectors,
        difference_of_means,
    )
    yield Row(
        "find_direction by DAS, 10 steps",
        partial(find, steps=10),
        lambda texts: ways.learn_direction(plain, texts, site, 10),
        same_answer=False,
    )
    yield Row("probe_accuracy", partial(gm.probe_accuracy, model, direction=found), accuracy)


def _circuits(model: gm.Model, plain: Plain) -> Iterator[Row]:
    heads = model.heads[:: model.n_heads // 2]
    circuit, everything = gm.Circuit([*heads, *model.mlps]), gm.Circuit([*model.heads, *model.mlps])
    parts, sizes = model.mlps[1:3], [2, len(circuit) // 2, len(circuit)]
    # As a search would leave it, with the later parts the stronger.
    circuit._search = SearchRecord(weights={str(part): n for n, part in enumerate(circuit)})

    def outside(kept: Sequence[gm.Circuit]) -> list[Tensor]:
        return [ways.mask_outside(plain, set(map(str, each))) for each in kept]

    def shares(texts: Texts, *kept: gm.Circuit) -> Tensor:
        """[circuit, pair], as shares of the mean gap. The first is the whole model's."""
        scores = torch.stack(plain.each(ways.circuit_scores, texts, outside(kept)), dim=1)
        return scores / scores[0].mean()

    def errors(texts: Texts, *kept: gm.Circuit) -> Tensor:
        intact, *others = shares(texts, *kept)
        return (torch.stack(others) - intact).abs().mean(dim=1)

    def margin(texts: Texts) -> Tensor:
        own, other = errors(texts, circuit, *gm.random_circuits(model, circuit, draws=1))
        return other - own

    def lost_by_part(texts: Texts) -> Tensor:
        kept = shares(texts, circuit, *(circuit - [part] for part in parts)).mean(dim=1)
        return kept[1] - kept[2:]

    def incompleteness(texts: Texts) -> Tensor:
        """With nothing taken out, and without the first part."""
        kept = [everything - parts[:1], circuit, circuit - parts[:1]]
        of_model, of_circuit = shares(texts, *kept).mean(dim=1).chunk(2)
        return (of_model - of_circuit).abs()

    def row(name: str, way: Callable[[Texts], Any], **options: Any) -> Row:
        experiment = getattr(gm, _first_word(name))
        return Row(name, lambda pairs: experiment(model, pairs, circuit, **options), way)

    yield Row(
        "faithfulness",
        partial(gm.faithfulness, model, keep=circuit),
        lambda texts: shares(texts, circuit)[1].mean(),
    )
    yield Row(
        "faithfulness of heads, by means",
        partial(gm.faithfulness, model, keep=heads, floor=0),
        lambda texts: plain.mean(ways.mean_ablated, texts, outside([circuit])),
        same_answer=False,
    )
    yield row("faithfulness_error", lambda texts: errors(texts, circuit))
    # It also reports what the circuit keeps alone.
    yield row("necessity", lambda texts: 1 - shares(texts, everything - circuit, circuit)[1].mean())
    yield row("against_random, 1 draw", margin, draws=1)
    yield row("sweep_parts, 2 parts", lost_by_part, parts=parts)
    yield row(
        "sweep_sizes, 3 sizes",
        lambda texts: shares(texts, *map(circuit.top, sizes))[1:].mean(dim=1),
        sizes=sizes,
    )
    yield row("minimality, 2 parts", lambda texts: lost_by_part(texts).abs().min(), parts=parts)
    yield row(
        "completeness, 2 subsets",
        lambda texts: 1 - incompleteness(texts).max(),
        parts=parts[:1],
        draws=0,
    )
    yield Row(
        "worst_subset, 1 step",
        lambda pairs: len(gm.worst_subset(model, pairs, circuit, parts=parts[:1], searches=1)),
        lambda texts: incompleteness(texts).argmax(),
    )
    yield Row(
        "find_circuit of nodes, by 20 gradients",
        partial(gm.find_circuit, model, nodes=len(circuit), steps=0),
        lambda texts: ways.learn_mask(plain, texts, 20),
        same_answer=False,
    )


def _divergence(model: gm.Model, plain: Plain, source: str) -> Row:
    """From a copy with a weaker first MLP. Ours also finds where they differ, and how."""
    old, plain_old = gm.load_model(source, dtype="float32", device="cpu", bos=True), Plain(source)
    plain_old.parts[0, "neurons"].weight *= 0.8
    old.module.load_state_dict(plain_old.module.state_dict())
    return Row(
        "divergence",
        partial(gm.divergence, model, reference=old),
        lambda texts: plain.mean(ways.divergence, texts, plain_old),
    )


def _blame(model: gm.Model, plain: Plain) -> Row:
    """The plain way is only the passes, as many as ours has just needed."""
    old, evaluations = model.with_random_weights(), 0

    def ours(pairs: list[gm.Pair]) -> None:
        nonlocal evaluations
        measure = partial(gm.logit_diff, pairs=pairs)
        evaluations = gm.blame(model, old, measure, evaluations=10).evaluations

    def passes(texts: Texts) -> list[Tensor]:
        return [plain.mean(ways.logit_diff, texts) for _ in range(evaluations)]

    return Row("blame, up to 10 evaluations", ours, passes, same_answer=False)


def _one_claim(source: str) -> Row:
    """Whole processes, with their imports and the loading of the model."""
    source = str(Path(source).resolve()) if Path(source).exists() else source
    # An installed library is not compiled anew at each start.
    installed = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    def shift_printed_by(code: str, *command: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test_claim.py").write_text(code, encoding="utf-8")
            whole = [sys.executable, *command, "test_claim.py"]
            done = subprocess.run(whole, cwd=folder, env=installed, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        return float(done.stdout.split("shift:")[1].split()[0])

    def ours(pairs: list[gm.Pair]) -> float:
        fields = [(pair.clean, pair.corrupted, pair.answer, pair.foil) for pair in pairs]
        options = {"model": source, "dtype": "float32", "device": "cpu", "bos": "yes"}
        flags = [f"--circuit-{name}={value}" for name, value in options.items()]
        code = _CLAIM.format(pairs=fields, site=ONE_HEAD)
        return shift_printed_by(code, "-m", "pytest", "-s", *flags)

    def plain(texts: Texts) -> float:
        end = _END_OF_SCRIPT.format(source=source, texts=texts, site=ONE_HEAD)
        return shift_printed_by(Path(ways.__file__).read_text(encoding="utf-8") + end)

    return Row("pytest of one claim, from start to exit", ours, plain)
