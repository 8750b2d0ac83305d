"""How two versions of a model differ, and whether their weights can be mixed at all."""

import re
from typing import Any, Protocol

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.engine.anatomy.stored_weights import first_quantised_part
from gps_metrics.engine.anatomy.user_hooks import hooks_in
from gps_metrics.engine.weights.parts import Selection, slots_of, stored_in

# Entries of a config on which no measurement depends.
_IDLE_SETTINGS = re.compile(
    r"_.*|transformers.*|(torch_)?dtype|architectures|use_cache|tie_word_embeddings"
    r"|initializer_range|task_specific_params|.*_token_id|.*(drop|dropout)"
)
_OF_ONE_MODEL = "Use two versions of one model"
# Counting takes 4 bytes for each number, which for all of 27b's embedding would be 6 GB. So few
# are also counted exactly in float32, which is many times quicker than in integers.
_COUNTED_AT_ONCE = 1 << 20


class Version(Protocol):
    """What these checks need of a `Backend`."""

    module: Any
    tokenizer: Any
    source: str
    n_heads: int


def require_two_versions(model: Version, other: Version) -> None:
    """Raise unless each weight of the `other` can stand in for the model's."""
    for each in (model, other):
        if part := first_quantised_part(each.module):
            raise CircuitError(
                f"{each.source}: {part} is quantised, so its weights cannot be mixed with others."
                " Save it dequantised, and use that copy."
            )
    if attached := list(hooks_in(model.module)):
        raise CircuitError(
            f"{model.source}: {attached[0] or 'it'} has a hook or a forward method of yours, which"
            " may depend on that very module. Attach it to the mixed model's module afterwards, or"
            " use with_edits."
        )
    ours, theirs = _shapes(model), _shapes(other)
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise CircuitError(
                f"{other.source} is of another shape than {model.source}: its {name} is"
                f" {theirs.get(name, 'missing')}, against {ours.get(name, 'none')}."
                f" {_OF_ONE_MODEL}."
            )
    require_one_vocabulary(model, other)


def require_one_vocabulary(model: Version, other: Version) -> None:
    """Raise unless each token has the same number in both."""
    vocabulary, others = model.tokenizer.get_vocab(), other.tokenizer.get_vocab()
    if vocabulary != others:
        differing = vocabulary.items() ^ others.items()
        token, number = min(differing, key=lambda entry: entry[::-1])
        raise CircuitError(
            f"{other.source} has another tokenizer than {model.source}: only one of them has"
            f" {token!r} as token {number}. {_OF_ONE_MODEL}, with one vocabulary."
        )


def settings_that_differ(module: Any, other: Any) -> list[str]:
    """The entries of their configs that a pass may depend on, such as `rope_parameters`."""
    ours, theirs = (each.config.get_text_config().to_dict() for each in (module, other))
    in_both = (key for key in ours if key in theirs and not _IDLE_SETTINGS.fullmatch(key))
    return [key for key in in_both if ours[key] != theirs[key]]


class Differences:
    """Counts the numbers that differ between two modules. Theirs are first rounded as ours are."""

    def __init__(self, module: Any, other: Any) -> None:
        self._ours, self._theirs = slots_of(module), slots_of(other)
        self._counts: dict[str, list[Tensor]] = {}

    def count(self, selection: Selection) -> int:
        """Among those weights."""
        total = 0
        for name, slices in selection.items():
            along = self._counts_along_axes(name)
            total += int(along[slices.axis][slices.is_taken].sum() if slices else along[0].sum())
        return total

    @torch.no_grad()
    def _counts_along_axes(self, name: str) -> list[Tensor]:
        """For each row of that weight, and for each column."""
        if name not in self._counts:
            ours, theirs = (_as_matrix(getattr(*each[name])) for each in (self._ours, self._theirs))
            n_rows = max(1, _COUNTED_AT_ONCE // max(1, ours.shape[1]))
            by_row, by_column = [], ours.new_zeros(ours.shape[1], dtype=torch.long)
            for own, other in zip(ours.split(n_rows), theirs.split(n_rows), strict=True):
                differs = (own != other.to(own)).float()
                by_row.append(differs.sum(dim=1).long())
                by_column += differs.sum(dim=0).long()
            self._counts[name] = [torch.cat(by_row).cpu(), by_column.cpu()]
        return self._counts[name]


def _as_matrix(weight: Tensor) -> Tensor:
    return torch.atleast_1d(weight)[..., None].flatten(1)


def _shapes(version: Version) -> dict[str, object]:
    slots = slots_of(version.module).items()
    of_weights = {name: list(stored_in(*slot).shape) for name, slot in slots}
    return {**of_weights, "number of heads": version.n_heads}
