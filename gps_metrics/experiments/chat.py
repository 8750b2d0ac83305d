"""Prompts as a user's turn in the model's chat template."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

from gps_metrics.data.inputs.designs import Design
from gps_metrics.data.inputs.pairs import (
    Answer,
    Answers,
    ChatText,
    Location,
    Pair,
    Side,
    Span,
    each_of,
)
from gps_metrics.data.inputs.texts import as_pairs
from gps_metrics.data.inputs.writing_systems import takes_a_space
from gps_metrics.engine.model import Model
from gps_metrics.engine.text.items import EncodedPair, warn_about
from gps_metrics.experiments.harness.chat_template import Template, Turn, conversation_of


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

    Args:
        system: a system turn, before all others.
        reply: the start of the model's answer, after the prompt.
        turns: earlier turns, each `{"role": ..., "content": ...}`. If one has "{prompt}" in its
            content, the prompt goes there, and not in a turn of its own at the end.
        template_options: passed to the template, such as `enable_thinking=False`.
    """
    template = Template(model, conversation_of(system, turns), template_options)
    before, after = template.around_the_prompt()
    template.warn_of_unused_options()
    template.warn_of_thinking(reply)

    def wrapped(item: EncodedPair, side: Side) -> str:
        text = getattr(item.pair, side)
        starts_like_it = before.strip() and text.startswith(before)
        ends_like_it = after.strip() and text.endswith(after)
        if item.pair._is_chat or starts_like_it or ends_like_it:
            raise item.error(
                "it is in the chat template already. Call in_chat once, on the plain prompts."
            )
        if template.rendered(text) != before + text + after:
            raise item.error(
                f"the chat template would alter the {side} prompt. Take white space off its ends."
            )
        return ChatText(before + text + after + reply)

    def moved(item: EncodedPair, name: str, side: Side) -> Span:
        return item.span_at(name, side if item.pair.corrupted else "clean").shifted(len(before))

    def converted(item: EncodedPair) -> Pair:
        pair = item.pair
        positions: dict[str, Location | tuple[Location, Location]] = {
            name: (moved(item, name, "clean"), moved(item, name, "corrupted"))
            for name in pair.positions
        }
        new = pair._changed(
            clean=wrapped(item, "clean"),
            corrupted=pair.corrupted and wrapped(item, "corrupted"),
            answer=_spaced(pair.answer, pair.clean, after + reply),
            foil=_spaced(pair.foil, pair.clean, after + reply),
            positions=positions,
        )
        return new._noting(
            counted_in={}, words=(), before_chat={"clean": pair.clean, "corrupted": pair.corrupted}
        )

    items = model.encode(as_pairs(pairs), any_length=True)
    chats = Design(map(converted, items))
    warn_about(
        [item for item, chat in zip(items, chats, strict=True) if _runs_on(chat)],
        "its answer would run on from the chat's last word. Start the answer with a space.",
    )
    return chats


def _spaced(answers: Answers, old_ending: str, new_ending: str) -> Answers:
    """With a leading space as the new ending of their prompt calls for, where the old differed."""
    if isinstance(answers, tuple):
        return tuple(cast(Answer, _spaced(each, old_ending, new_ending)) for each in answers)
    if not (isinstance(answers, str) and new_ending):
        return answers
    if new_ending[-1].isspace():
        return answers.removeprefix(" ") or answers
    had_one_before_it = old_ending[-1].isspace()
    lacks_one = had_one_before_it and takes_a_space(new_ending) and answers[:1].isalpha()
    return f" {answers}" if lacks_one else answers


def _runs_on(chat: Pair) -> bool:
    starts = (each[:1] for each in each_of(chat.answer) if isinstance(each, str))
    return chat.clean[-1].isalpha() and takes_a_space(chat.clean) and any(map(str.isalpha, starts))
