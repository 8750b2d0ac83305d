"""The logit lens, direct effects and generation, held to plain hooked passes."""

import torch

from benchmarks.families.hooked import HookedModel
from benchmarks.families.prompts import PAIRS, TOLERANCE
from benchmarks.families.table import CheckResult
from benchmarks.families.tiny_models import WORDS
from gps_metrics import Model, ResidPost, direct_effects, generate, logit_lens

_ANSWER, _FOIL = 4, 5  # the tokens of the pairs' "w1" and "w2"
# One prompt grows past the tiny models' windows, and one starts beyond them.
_PROMPTS = [" ".join(WORDS[3:][:length]) for length in (5, 21, 21, 30)]
_NEW_TOKENS, _END = 6, 1


def lens(model: Model, hooked: HookedModel) -> CheckResult:
    """Each layer's output at the last token, put in place of the last layer's by hand."""
    pair, last_layer = PAIRS[0], ResidPost(max(hooked.layers))
    found, tokens = logit_lens(model, [pair]), model.tokenizer.encode(pair.clean)
    errors = []
    for site in map(ResidPost, hooked.layers):
        logits = hooked.patched(last_layer, -1, tokens, tokens, taken_at=site)
        errors.append(abs(found[site].value - float(logits[_ANSWER] - logits[_FOIL])))
    return _judged(max(errors))


def direct(model: Model, hooked: HookedModel) -> CheckResult:
    """They add up to the logit difference of a plain pass, with any cap taken off."""
    pair = PAIRS[0]
    effects = direct_effects(model, [pair])
    logits = hooked.logits(model.tokenizer.encode(pair.clean)).double()
    if cap := model.backend.runner.executors.probe.logit_cap:
        logits = cap * torch.atanh(logits / cap)
    total = sum(each.value for each in [*effects.values(), effects.biases, effects.rest])
    return _judged(abs(total - float(logits[_ANSWER] - logits[_FOIL])))


def generation(model: Model, hooked: HookedModel) -> CheckResult:
    """Greedy and steered, against a whole pass for each token."""
    site = ResidPost(min(hooked.layers))
    texts = generate(model.with_edits({site: torch.tanh}), _PROMPTS, max_tokens=_NEW_TOKENS)
    for prompt, text in zip(_PROMPTS, texts, strict=True):
        tokens = model.tokenizer.encode(prompt)
        n_given = len(tokens)
        for _ in range(_NEW_TOKENS):
            token = int(hooked.visited(site, tokens, slice(1, None), torch.tanh_).argmax())
            if token == _END:
                break
            tokens.append(token)
        if text != model.backend.text_of(tokens[n_given:]):
            return CheckResult("wrong", "it writes another text")
    return CheckResult("right")


def _judged(error: float) -> CheckResult:
    if not error <= TOLERANCE:
        return CheckResult("wrong", f"it is off by {error:.2g}")
    return CheckResult("right", error=error)
