"""Prompts as a user's turn in the model's chat template."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.designs import Design
from gps_metrics.data.inputs.pairs import (
    Location,
    Pair,
    Side,
    Span,
)
from gps_metrics.data.inputs.spaces import (
    with_spaces_after,
)
from gps_metrics.data.inputs.texts import as_pairs
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.chat_template import Template, Turn, conversation_of
from gps_metrics.model import Model


def in_chat(
    model: Model,
    pairs: Iterable[Pair | str],
    *,
    system: str | None = None,
    reply: str = "",
    turns: Sequence[Turn] = (),
    **template_options: Any,
) -> Design:
    """The `pairs`, or plain sentences, with each as a user's turn in `model`'s chat template.

    The model reads the tokens of `apply_chat_template`, with no BOS but the template's own. A
    template that prints today's date gets 26 July 2024. Named positions stay on their words. Where
    the new prompt ends in white space, as most templates do, answers lose their leading space.
    A reasoning model's thinking is turned off, or its thought closed, so that its answer follows.

    Args:
        system: a system turn, before all others.
        reply: the start of the model's answer, after the prompt.
        turns: earlier turns, each `{"role": ..., "content": ...}`. If one has "{prompt}" in its
            content, the prompt goes there, and not in a turn of its own at the end.
        template_options: passed to the template, such as `enable_thinking=True`.
    """
    as_given = Template(model, conversation_of(system, turns), template_options)
    as_given.require_known_options()
    chat_as_given = as_given.rendered("") + reply
    template, reply = as_given.before_answer(reply)
    before, after = template.around_the_prompt()
    is_changed = template.rendered("") + reply != chat_as_given

    def wrapped(item: EncodedPair, side: Side) -> str:
        text = getattr(item.meant, side)
        starts_like_it = before.strip() and text.startswith(before)
        ends_like_it = after.strip() and text.endswith(after)
        if item.is_chat(side) or starts_like_it or ends_like_it:
            raise item.error(
                "it is in the chat template already. Call in_chat once, on the plain prompts."
            )
        if template.rendered(text) != before + text + after:
            raise item.error(
                f"the chat template would alter the {side} prompt. Take white space off its ends."
            )
        return before + text + after + reply

    def moved(item: EncodedPair, name: str, side: Side) -> Span:
        return item.span_at(name, side if item.pair.corrupted else "clean").shifted(len(before))

    def converted(item: EncodedPair) -> Pair:
        pair = item.meant
        positions: dict[str, Location | tuple[Location, Location]] = {
            name: (moved(item, name, "clean"), moved(item, name, "corrupted"))
            for name in pair.positions
        }
        new = replace(
            with_spaces_after(after + reply, pair),
            clean=wrapped(item, "clean"),
            corrupted=pair.corrupted and wrapped(item, "corrupted"),
            positions=positions,
        )
        return new._noting(
            counted_in={},
            before_chat={"clean": pair.clean, "corrupted": pair.corrupted},
            chat_opening=before,
            skips_thought=is_changed and not as_given.asks_for_thinking,
        )

    chats = Design(map(converted, model.backend.encode(as_pairs(pairs), any_length=True)))
    _require_one_bos_rule(model, chats[0].clean)
    return chats


def _require_one_bos_rule(model: Model, chat: str) -> None:
    """A prompt that is made from a chat's text must be read as that chat is."""
    (item,) = model.backend.encode(Pair(chat), any_length=True)
    if item.encoded("clean").own.start:
        raise CircuitError(
            f"{model.source}: it adds a BOS to prompts, and this chat template has none and is not"
            " known by its start. Put {{ bos_token }} in the template, or load the model with"
            " bos=False."
        )
