"""What a model writes after each prompt."""

import math
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

from gps_metrics.data.errors import CircuitError, as_seed
from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.inputs.spaces import without_last_space
from gps_metrics.data.inputs.texts import as_pairs
from gps_metrics.data.inputs.writing_systems import ends_in_a_letter
from gps_metrics.data.results.intervals import SEED
from gps_metrics.data.results.texts import Continuation, Generations
from gps_metrics.data.sites import Site
from gps_metrics.engine.generation.batch import Decoding, Start
from gps_metrics.engine.generation.continuing import Continuer
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import (
    check,
    require_count,
    require_model,
    require_side,
)
from gps_metrics.experiments.harness.loop import sample_of, warn_of_no_break_spaces
from gps_metrics.experiments.harness.progress import progress_bar
from gps_metrics.experiments.metrics.scoring import SPACES_MENDED, how_read
from gps_metrics.model import Model


def generate(
    model: Model,
    prompts: Iterable[Pair | str],
    *,
    max_tokens: int = 20,
    temperature: float = 0,
    top_p: float = 1,
    seed: int = SEED,
    on: Side = "clean",
) -> Generations:
    """Continue each prompt, with the model's edits. The checkpoint's own settings play no part.

    An edit without a position reaches every token but a BOS, the new ones too. One with a
    position, even "all", reaches only those tokens of the prompt.

    The checkpoint's end tokens are used. A space at the end of a prompt is left out. `.finished`
    says whether the model ended a text.

    Args:
        model: what `load_model` or `with_edits` gives.
        prompts: pairs, or plain sentences. For a chat model, pass them through `in_chat`.
        max_tokens: the most to add. The token that ends a text or a turn stops it, and is left out.
        temperature: 0 takes the likeliest token each time, and above 0 they are drawn.
        top_p: draw only among the likeliest tokens that together have this probability.
        seed: with the prompt it decides the draws, whatever the other prompts are. A prompt that
            is given twice gets two different texts.
        on: which prompt of each pair is continued.

    Returns:
        A list of the continuations, without their prompts. `.count(condition)` makes of them a
        count to claim, and the report then shows them.
    """
    require_model(model)
    require_side("on", on)
    _require_decoding(max_tokens, temperature, top_p)
    seed, given = as_seed(seed), model.backend.encode(as_pairs(prompts))
    items = model.backend.encode(_ending_in_a_word(item, on) for item in given)
    check(items, [on], [])
    warn_of_no_break_spaces(items, [on])

    times_seen: Counter[str] = Counter()

    def start_of(item: EncodedPair) -> Start:
        prompt, text = item.prompt(on), item.encoded(on).text
        if model.context and len(prompt) + max_tokens - 1 > model.context:
            raise item.error(
                f"its {len(prompt)} tokens and {max_tokens} more run past the {model.context} that"
                " the model reads. Shorten it, or lower max_tokens."
            )
        times_seen[text] += 1
        own_seed = random.Random(ascii((seed, text, times_seen[text]))).getrandbits(63)
        return Start(prompt, item.continued(on, (0,) * max_tokens)[len(prompt) :], own_seed)

    decoding = Decoding(max_tokens, temperature, top_p, model.source)
    continuer = Continuer(model.backend, decoding)
    with progress_bar("generating", len(items)) as bar:
        written = continuer.continued(list(map(start_of, items)), bar.update)

    texts, ends = [], model.backend.ends
    for item, tokens in zip(given, written, strict=True):
        is_finished = tokens[-1] in ends
        text = Continuation(model.backend.text_of(tokens[: len(tokens) - is_finished]))
        text.finished = is_finished
        texts.append(text._following(item.name, item.pair, item.pair._plain(on)))
    drawn = f"at temperature {temperature:g}, top_p {top_p:g}, seed {seed}"
    method = f"Up to {max_tokens} tokens from {model.label}, {drawn if temperature else 'greedily'}"
    is_mended = any(a.pair != b.pair for a, b in zip(given, items, strict=True))
    method += f", {SPACES_MENDED}" if is_mended else ""
    method += how_read(model, items) + _reach_of(items[0].edited_sites)
    return Generations(texts, method, sample_of(items, [on], answers=False))


def _ending_in_a_word(item: EncodedPair, side: Side) -> Pair:
    """Its pair, without a space at that prompt's end: the model writes one with its next word.

    One that ends a chat template stays.
    """
    if getattr(item.pair, side) is None:
        return item.pair
    prompt = without_last_space(getattr(item.meant, side))
    is_meant = item.pair.literal or (item.is_chat(side) and not ends_in_a_letter(prompt))
    trimmed: dict[str, Any] = {side: prompt}
    return item.meant if is_meant else replace(item.meant, **trimmed)


def _require_decoding(max_tokens: int, temperature: float, top_p: float) -> None:
    require_count("max_tokens", max_tokens, of="tokens")
    if not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
        raise CircuitError(f"temperature={temperature!r} is not one. Use 0, or a number above it.")
    if not (isinstance(top_p, Real) and 0 < top_p <= 1) or (top_p < 1 and not temperature):
        raise CircuitError(
            f"top_p={top_p!r} needs to be above 0 and at most 1, with a temperature above 0. Set"
            " both, or leave it out."
        )


def _reach_of(edited: list[Site]) -> str:
    """Which tokens the edits reach, as the end of a method."""
    everywhere = [str(site) for site in edited if site.position is None]
    in_prompt = [str(site) for site in edited if site.position is not None]
    reaches = {"every token but a BOS": everywhere, "the prompt alone": in_prompt}
    return "".join(
        f"; {', '.join(sites)} edited in {tokens}" for tokens, sites in reaches.items() if sites
    )
