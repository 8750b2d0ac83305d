"""From stimuli to pairs: solved examples, then the question about one sentence."""

from collections.abc import Iterable
from typing import Literal

from gps_metrics.data.errors import NotApplicable
from gps_metrics.data.inputs.pairs import Pair, Span
from gps_metrics.garden_path.positions import sentence_positions
from gps_metrics.garden_path.stimuli import Control, Item, Stimuli

Sentence = Literal["garden_path", "twin", "clear"]
SENTENCE_NAMES: dict[Sentence, str] = {
    "garden_path": "garden path",
    "twin": "twin",
    "clear": "clear sentence",
}


class Prompts:
    """Prompts in one phrasing, by default the first.

    The answer is the verb label, the foil the noun's.
    """

    def __init__(self, stimuli: Stimuli, phrasing: str | None = None) -> None:
        study = stimuli.study
        self._template = study.phrasings[phrasing or next(iter(study.phrasings))]
        self._answers = study.answers
        self._solved = ""
        for example in study.solved:
            question = self._template.format(sentence=example.sentence, word=example.word)
            self._solved += f"{question}{getattr(study.answers, example.reading)}\n"

    def ask(self, sentence: str, word: str) -> str:
        return self._solved + self._template.format(sentence=sentence, word=word)

    def pairs(self, items: Iterable[Item], clean: Sentence = "garden_path") -> list[Pair]:
        """Each item's `clean` sentence against its twin, named by its garden path."""
        pairs = []
        for item in items:
            sentences = getattr(item, clean), item.twin
            if not sentences[0]:
                raise NotApplicable(
                    "The stimuli lack clear sentences. Give every item one, in a column named"
                    " clear."
                )
            places = [
                self._positions(*sentences, item.word),
                self._positions(*sentences[::-1], item.word),
            ]
            pair = Pair(
                self.ask(sentences[0], item.word),
                None if clean == "twin" else self.ask(item.twin, item.word),
                self._answers.verb,
                self._answers.noun,
                id=item.garden_path,
                positions={name: (places[0][name], places[1][name]) for name in places[0]},
            )
            pairs.append(pair.with_names(SENTENCE_NAMES[clean], "twin"))
        return pairs

    def controls(self, controls: Iterable[Control]) -> list[Pair]:
        verb, noun = self._answers.verb, self._answers.noun
        return [
            Pair(self.ask(c.sentence, c.word), None, verb, noun, id=f"{c.sentence} ({c.word})")
            for c in controls
        ]

    def _positions(self, sentence: str, other: str, word: str) -> dict[str, Span]:
        before_sentence = self._solved + self._template.partition("{sentence}")[0]
        before_word = self._solved + self._template.partition("{word}")[0].format(sentence=sentence)
        within = sentence_positions(sentence, word, other if other != sentence else "")
        positions = {name: span.shifted(len(before_sentence)) for name, span in within.items()}
        return positions | {"quoted": Span(0, len(word)).shifted(len(before_word))}
