"""The combinations that the laws are tried on, each said once to the library and once to the
reference. A new family, source of values or metric joins the draw here, and a site in subjects.py.
"""

import math
import random
import warnings
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from unittest import mock

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from subjects import HYBRID, draw_sites, draw_texts, models, seeded, tokens_of
from support.reference import Write
from support.reference_texts import matching
from support.tiny import WORDS

import gps_metrics as gps
from gps_metrics.engine.executors.general import forward_pass
from gps_metrics.engine.model_edits import NoiseAtToken

END = 1  # of a text, by the models' configs
FAMILIES = ["llama", "gemma3_text", "gpt2", "olmo2", "gemma2", "gpt_neox", "qwen3", "bloom"]
POSITIONS = ["all", "last", "name", "all of name"]
METRICS = ["logit difference", "longer answers", "prob_diff", "KL", "a user's KL", "surprisal"]
METRICS += ["whole words"]
PLAIN_VALUES = ["zero", "mean", "resample"]
VALUES = [*PLAIN_VALUES, "mean over", "mean by", "resample over", "site_means"]
VALUES += ["vector", "by item", "function", "noise"]
VARIATIONS = ["plain"] * 3 + ["with_edits"] * 2 + ["hook", "spread", "new weights", "quantised"]
VARIATIONS += ["with_weights"]
GRAD_MODES = {"on": torch.enable_grad, "off": torch.no_grad, "inference": torch.inference_mode}
# In the metric's unit. For bfloat16, that is law 7.
TOLERANCE = {"float32": 2e-4, "bfloat16": 0.2}


def examples(count):
    """Seeded. A failure is not shrunk, which would take minutes: its seed gives it again."""
    return settings(
        max_examples=count,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@dataclass(frozen=True)
class Case:
    """One combination. `seed` gives its prompts and sites."""

    family: str
    dtype: str
    engine: str
    variation: str
    metric_name: str
    lengths: str
    grad_mode: str
    seed: int

    def random(self, purpose):
        return random.Random(f"{self} {purpose}")

    @cached_property
    def texts(self):
        """For each item, its clean and its corrupted prompt."""
        return draw_texts(self.random("texts"), self.lengths)

    @cached_property
    def pairs(self):
        return list(map(self._pair, self.texts))

    @cached_property
    def _donor(self):
        """The two prompts of one more pair, for `over=`."""
        return draw_texts(self.random("donor"), self.lengths)[0]

    def _pair(self, both):
        def span(text):
            start = len(" ".join([*text.words[: text.named], ""]))
            return gps.Span(start, start + len(text.words[text.named]))

        positions, group = {"name": tuple(map(span, both))}, _group_of(both)
        return gps.Pair(*map(str, both), *self._answers, positions=positions, group=group)

    @property
    def _answers(self):
        special = {"longer answers": (" w1 w4s", " w2 w5"), "whole words": (" w1", " w1s")}
        return special.get(self.metric_name, (" w1", " w2"))

    @property
    def metric(self):
        def own_kl(prediction):
            clean = prediction.clean.log_probs
            return torch.kl_div(prediction.log_probs, clean, log_target=True).sum()

        return {
            "prob_diff": gps.prob_diff,
            "KL": gps.kl_from_clean,
            "a user's KL": own_kl,
            "surprisal": gps.surprisal_of(-1),
            "whole words": self.random("ending").choice([None, gps.whole_word_logit_diff]),
        }.get(self.metric_name)

    @property
    def tolerance(self):
        return TOLERANCE[self.dtype] * (0.1 if self.metric_name == "prob_diff" else 1)

    # The model, as the library has it

    @cached_property
    def _edits(self):
        """For `with_edits`: each site, its position or None, and what it is given."""
        draw, edits = self.random("edits"), []
        for site in draw_sites(self.family, draw, 2) if self.variation == "with_edits" else ():
            vector = 0.3 * seeded(self.seed, site.width)
            steer = draw.choice([lambda x, v=vector: x + v, lambda x: 0.5 * x + x.tanh(), vector])
            edits.append((site, draw.choice([None, None, *POSITIONS]), steer))
        return edits

    @property
    def _version(self):
        return HYBRID if self.variation == "with_weights" else 0

    @cached_property
    def model(self):
        model = models(self.family, self.dtype, self._version)[0].with_engine(self.engine)
        edits = {site.ours.at(at) if at else site.ours: new for site, at, new in self._edits}
        return model.with_edits(edits) if edits else model

    @property
    def other_model(self):
        return models(self.family, self.dtype, 1)[0].with_engine(self.engine)

    @contextmanager
    def running(self):
        """Within this block, both models have the variation. Call the library through `call`."""
        with ExitStack() as undo:
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            if self.random("shortcuts").random() < 0.6:
                # So few tokens would not otherwise be worth the general executor's cache.
                undo.enter_context(mock.patch.object(forward_pass, "LEAST_COST", 0))
            if self.variation == "new weights":
                undo.enter_context(self.model.reusing_passes())
                with suppress(gps.CircuitError):  # a refusal will come again
                    gps.patch(self.model, self.pairs, self.model.heads, at="last", unit="raw")
            for module in (self.model.module, self.reference().module):
                _vary(self.variation, module, self.reference(), undo)
            self._seen.clear()
            yield

    def call(self, experiment, *args, **options):
        with GRAD_MODES[self.grad_mode]():
            return experiment(self.model, *args, **options)

    # The same, for the reference

    def reference(self, other=False):
        return models(self.family, self.dtype, 1 if other else self._version)[1]

    def standing(self, text):
        return [
            Write(site.spot, at and text.indices(at), new if callable(new) else lambda _, v=new: v)
            for site, at, new in self._edits
        ]

    @cached_property
    def _seen(self):
        """By text, the activations of its unpatched run."""
        return {}

    def read(self, text, site):
        """With a row for each token."""
        if text not in self._seen:
            self._seen[text] = self.reference().run(tokens_of(text), self.standing(text))[1]
        return site.spot.read(self._seen[text][site.spot[:2]])

    def taken_from(self, source, target, site, position):
        return self.read(source, site)[matching(target, source, position)]

    def score(self, item, side, writes=(), edges=None):
        """Of that prompt of that item, with `writes` made at sites, or else along cut `edges`.

        Writes that depend on the tokens, with an answer's among them, come as a function of those.
        """
        text, reference = self.texts[item][side], self.reference()

        @cache
        def log_probs(more=()):
            tokens, standing = tokens_of(text) + list(more), self.standing(text)
            made = writes(tokens) if callable(writes) else writes
            if edges is None:
                return reference.run(tokens, [*standing, *made])[0].log_softmax(1)
            return reference.run_edges(tokens, edges, made, standing).log_softmax(1)

        def log_prob_of(answer):
            tokens = tokens_of(answer)[1:]
            return log_probs(tuple(tokens[:-1]))[range(-len(tokens), 0), tokens].sum()

        def log_prob_of_word(answer):
            any_word = [END, *tokens_of(" ".join([*WORDS, "a"]))[1:]]
            next_word = log_probs(tuple(tokens_of(answer)[1:]))[-1, any_word]
            return log_prob_of(answer) + next_word.logsumexp(0)

        if self.metric_name == "whole words":
            return log_prob_of_word(self._answers[0]) - log_prob_of_word(self._answers[1])
        if self.metric_name == "surprisal":
            return -log_probs()[-2, tokens_of(text)[-1]] / math.log(2)
        if "KL" in self.metric_name:
            clean = self.texts[item][0]
            intact = reference.run(tokens_of(clean), self.standing(clean))[0][-1].log_softmax(0)
            return (intact.exp() * (intact - log_probs()[-1])).sum()
        if self.metric_name == "longer answers":
            return log_prob_of(self._answers[0]) - log_prob_of(self._answers[1])
        answer, foil = log_probs()[-1, tokens_of("w1 w2")[1:]]
        return answer.exp() - foil.exp() if self.metric_name == "prob_diff" else answer - foil

    # What is put in

    def values(self, kind, sites, position):
        """`to=` and `over=` for the library, and for each item the reference's writes."""
        if kind == "site_means":
            to = self.call(gps.site_means, self.pairs, [s.ours for s in sites], at=position)
            return {"to": to}, self.values("mean", sites, position)[1]
        given = {site: self._given(kind, site, position) for site in sites}
        writes = [
            [Write(s.spot, clean.indices(position), new[n]) for s, (_, new) in given.items()]
            for n, (clean, _) in enumerate(self.texts)
        ]
        if kind in ("vector", "by item"):
            return {"to": {site.ours.at(position): to for site, (to, _) in given.items()}}, writes
        over = [self._pair(self._donor)] if kind.endswith("over") else None
        return {"to": given[sites[0]][0], "over": over}, writes

    def _given(self, kind, site, position):
        """The library's `to=` for one site, and for each item a function of its old values."""

        def constants(rows):
            return [lambda _, own=own: own for own in rows]

        def mean(sources, target):
            return sum(self.taken_from(t, target, site, position) for t in sources) / len(sources)

        cleans, placed = [clean for clean, _ in self.texts], site.ours.at(position)
        if kind == "zero":
            return kind, [torch.zeros_like] * len(cleans)
        if kind == "mean":
            everyone = [text for both in self.texts for text in both]
            return kind, constants(mean(everyone, clean) for clean in cleans)
        if kind == "mean by":
            alike = defaultdict(list)
            for both in self.texts:
                alike[_group_of(both)] += both
            means = (mean(alike[_group_of(both)], both[0]) for both in self.texts)
            return gps.MeanBy("group"), constants(means)
        if kind == "mean over":
            return "mean", constants(mean(self._donor, clean) for clean in cleans)
        if kind == "resample over":
            return "resample", constants(mean(self._donor[1:], clean) for clean in cleans)
        if kind == "resample":
            return kind, constants(self.taken_from(b, a, site, position) for a, b in self.texts)
        if kind == "vector":
            vector = 0.5 * seeded(self.seed, site.width)
            return vector, constants([vector] * len(cleans))
        if kind == "function":
            return torch.sin, [torch.sin] * len(cleans)
        if kind == "by item":
            own = self.call(gps.activations, self.pairs, placed)[placed]
            return -own, constants(-self.read(a, site)[a.indices(position)] for a in cleans)
        # Only the library knows its draws. Noise on a site that is set to 0 shows them.
        noise = gps.Noise(0.3, seed=self.seed)
        if site.spot.decoder:  # a feature does not read as what it was set to

            def drawn_for(item):
                encoded, indices = item.encoded("clean"), item.indices(position, "clean")
                noises = [NoiseAtToken.at(noise, placed, encoded, i, ()) for i in indices]
                return torch.stack([each.drawn(1) for each in noises])

            rows = map(drawn_for, self.model.backend.encode(self.pairs))
            return noise, [lambda old, own=own: old + own for own in rows]
        zeroed = self.model.with_edits({placed: torch.zeros_like}).with_edits({placed: noise})
        drawn = [gps.activations(zeroed, pair, placed)[placed][0] for pair in self.pairs]
        return noise, [lambda old, own=own: old + own for own in drawn]


def _group_of(both):
    """It puts the first two pairs together, and a third apart."""
    clean, _ = both
    return "third" if clean.words[clean.named].removesuffix("s") in WORDS[14:16] else "first two"


def _vary(variation, module, reference, undo):
    """Change a module as a user might, until `undo` is closed."""
    path_of = {part: path for path, part in reference.module.named_modules()}
    path = path_of[reference.part("heads", 1)]
    projection, attention = (module.get_submodule(p) for p in (path, path.rpartition(".")[0]))
    if variation == "hook":
        undo.enter_context(projection.register_forward_hook(lambda _, __, x: x.cumsum(1) / 2))
    elif variation == "spread":
        add_hook_to_module(attention, AlignDevicesHook(module.device))
        undo.callback(vars(attention).pop, "forward")
        undo.callback(remove_hook_from_module, attention)
        forward = attention.forward
        attention.forward = lambda *args, **named: (-forward(*args, **named)[0], None)
    elif variation == "quantised":
        # As a quantised layer: its weight is not what it multiplies by, and its batch matters.
        product, projection.quantization_scheme = projection.forward, "a double's"
        projection.forward = lambda inputs: product(inputs) / (1 + len(inputs))
        undo.callback(delattr, projection, "quantization_scheme")
        undo.callback(delattr, projection, "forward")
    elif variation == "new weights":
        for weight in attention.parameters():
            # Through `.data`, of which torch keeps no count.
            undo.callback(weight.data.mul_(0.5).mul_, 2)


def cases(**fixed):
    """Hypothesis draws the bits of a seed.

    Its own choices would favour the first of each list, and its integers vary with the constants in
    whatever modules happen to be imported.
    """
    choices = {
        "family": FAMILIES,
        "dtype": ["float32", "float32", "bfloat16"],
        "engine": ["fast", "fast", "fast", "general", "general", "transformer_lens"],
        "variation": VARIATIONS,
        "metric_name": METRICS,
        "lengths": ["equal", "unequal"],
        "grad_mode": list(GRAD_MODES),
    } | fixed

    def case(bits):
        seed = sum(bit << place for place, bit in enumerate(bits))
        draw = random.Random(f"{seed} {fixed}")
        return Case(**{name: draw.choice(among) for name, among in choices.items()}, seed=seed)

    return st.tuples(*[st.booleans()] * 24).map(case)
