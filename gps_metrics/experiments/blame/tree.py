"""The parts whose weights differ, as a tree: the model, halves of its layers, down to heads."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.blame import WeightPart
from gps_metrics.data.results.circuit_parts import OUTPUT
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.sites import AttnOut, Embed, MlpOut, ResidPost
from gps_metrics.engine.weights.versions import Differences
from gps_metrics.model import Model

# So many are tried one by one: to halve them first would take more evaluations.
_MOST_CHILDREN = 3


@dataclass(eq=False)
class PartGroup:
    """Parts that get their old weights together. Its `children` need not have all those weights."""

    parts: tuple[WeightPart, ...]
    children: Sequence["PartGroup"] = ()
    # It is one thing in the model, which can be a culprit: not just a half of some layers or heads.
    is_a_unit: bool = True
    # Of the change, once it has been measured. It stays None where that is inconclusive.
    share: Measurement | None = field(default=None, init=False)
    is_split: bool = field(default=False, init=False)

    @property
    def value(self) -> float:
        return 0.0 if self.share is None else self.share.value

    @property
    def measured_children(self) -> list["PartGroup"]:
        return [child for child in self.children if child.share is not None]


class TreeMaker:
    """Parts whose weights are the same in both undo nothing, and so are left out unmeasured."""

    def __init__(self, new: Model, old: Model) -> None:
        self._model, self._differences = new, Differences(new.module, old.module)

    def root(self) -> PartGroup | None:
        """None if no weight differs."""
        layers = [each for layer in range(self._model.n_layers) for each in self._layer(layer)]
        differing = [*self._unit([Embed()]), *_halves(layers), *self._unit([OUTPUT])]
        return _joined(differing) if differing else None

    def _layer(self, layer: int) -> list[PartGroup]:
        if not self._n_differing([ResidPost(layer)]):
            return []
        halves = [*self._attention(layer), *self._unit([MlpOut(layer)])]
        return self._unit([ResidPost(layer)], halves, [AttnOut(layer), MlpOut(layer)])

    def _attention(self, layer: int) -> list[PartGroup]:
        if not self._n_differing([AttnOut(layer)]):
            return []
        sharing, units = self._model.backend.heads_sharing(layer), []
        for heads in sharing:
            alone = [each for head in heads if len(heads) > 1 for each in self._unit([head])]
            units += self._unit(heads, _halves(alone), heads)
        every_head = [head for heads in sharing for head in heads]
        return self._unit([AttnOut(layer)], _halves(units), every_head)

    def _unit(
        self,
        parts: Sequence[WeightPart],
        children: Sequence[PartGroup] = (),
        in_full: Sequence[WeightPart] = (),
    ) -> list[PartGroup]:
        """Its group, if any of its weights differ. The children would be `in_full` if all did."""
        if not (n_differing := self._n_differing(parts)):
            return []
        of_children = [part for child in children for part in child.parts]
        if self._n_differing(of_children) < n_differing or of_children == list(in_full):
            return [PartGroup(tuple(parts), children)]
        # All that differs is in some of its parts, which name it more exactly.
        return [children[0] if len(children) == 1 else PartGroup(tuple(of_children), children)]

    def _n_differing(self, parts: Sequence[WeightPart]) -> int:
        present = list(filter(self._is_in_the_model, parts))
        return self._differences.count(self._model.backend.weights_of(present))

    def _is_in_the_model(self, part: WeightPart) -> bool:
        """A layer of Mamba has no attention, and one with two MLPs has no `MlpOut`."""
        try:
            if isinstance(part, AttnOut | MlpOut):
                self._model.backend.require_site(part)
        except CircuitError:
            return False
        return True


def _halves(groups: list[PartGroup]) -> list[PartGroup]:
    if len(groups) <= _MOST_CHILDREN:
        return groups
    middle = len(groups) // 2
    return [_joined(_halves(half)) for half in (groups[:middle], groups[middle:])]


def _joined(groups: list[PartGroup]) -> PartGroup:
    parts = tuple(part for group in groups for part in group.parts)
    return groups[0] if len(groups) == 1 else PartGroup(parts, groups, is_a_unit=False)
