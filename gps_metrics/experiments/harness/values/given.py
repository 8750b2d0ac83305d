"""Values that the user gives: tensors, functions or noise, for all sites or for each."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError, raise_all
from gps_metrics.data.fills import Noise
from gps_metrics.data.sites import Head, Site, as_sites
from gps_metrics.engine.model_edits import NoiseAtToken
from gps_metrics.engine.request import Edit, Runs, Transform, Whole
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.engine.text.positions import has_several_tokens
from gps_metrics.engine.user_values import UserFunction, as_function, as_tensor, shape_of
from gps_metrics.experiments.harness.arguments import position_of
from gps_metrics.experiments.harness.loop import write
from gps_metrics.experiments.harness.values.kinds import Values
from gps_metrics.experiments.harness.values.means import Means
from gps_metrics.model import Model

# For each item, [token, feature].
_ByItem = dict[EncodedPair, Tensor]


class Given(Values):
    """`to` is a tensor, a function or `Noise`, or a dict that has one of those for each site."""

    def __init__(
        self, model: Model, items: Sequence[EncodedPair], sites: Sequence[Site], to: Any
    ) -> None:
        super().__init__(items)
        self._model, self.description = model, _description_of(to)
        self._parts = {site: _parts_of(model, site) for site in sites}
        self._given: dict[Site, _ByItem | Transform | Noise] = {}
        is_by_site = isinstance(to, Mapping)
        by_site = dict(zip(as_sites(list(to)), to.values(), strict=True)) if is_by_site else {}
        problems = []
        for site in (part for parts in self._parts.values() for part in parts):
            try:
                given = _look_up(by_site, site) if is_by_site else to
                self._given[site] = self._checked(site, given, is_for_position=site in by_site)
            except CircuitError as error:
                problems.append(str(error))
        raise_all(problems)

    def _edits(self, runs: Runs, item: EncodedPair, site: Site) -> list[Edit]:
        return [self._edit(item, part) for part in self._parts[site]]

    def _edit(self, item: EncodedPair, site: Site) -> Edit:
        given = self._given[site]
        if not isinstance(given, Noise):
            return write(item, site, self.side, given[item] if isinstance(given, dict) else given)
        tokens, width = item.indices(position_of(site), self.side), self._width_of(site)
        encoded, prompt = item.encoded(self.side), item.prompt(self.side)
        noises = [
            NoiseAtToken.at(given, site, encoded, index, getattr(prompt[index], "edits", ()))
            for index in tokens
        ]
        return Edit(site, tokens, torch.stack([each.drawn(width) for each in noises]), adds=True)

    def _width_of(self, site: Site) -> int:
        return self._model.backend.sample_of(site).shape[1]

    def _checked(
        self, site: Site, given: Any, is_for_position: bool
    ) -> _ByItem | Transform | Noise:
        """`is_for_position` says that it was given under the site with this very position."""
        self._model.backend.require_one_width(site)
        if isinstance(given, Noise):
            return given
        if (function := as_function(given)) is not None:
            return UserFunction(function, site, self._model.backend.sample_of(site))
        if start := self._model.backend.document_start:
            raise CircuitError(
                f"This experiment reads the prompts after {start}, and values"
                " in to= may be from passes without it. Load the model with bos=True or bos=False."
            )
        self._model.backend.require_same_at_every_index(site, "a tensor")
        return self._by_item(site, given, is_for_position)

    def _by_item(self, site: Site, given: Any, is_for_position: bool) -> _ByItem:
        position, width, n_items = position_of(site), self._width_of(site), len(self.items)
        counts = [len(item.indices(position, self.side)) for item in self.items]
        of_items, shape = _of_each_item(site, given)
        is_for_all = len(of_items) == 1

        could_be_by_item = is_for_all and n_items > 1 and of_items[0].shape == (n_items, width)
        if could_be_by_item and set(counts) == {n_items} and not is_for_position:
            raise CircuitError(
                f"The values for {site} are {shape}, and there are as many pairs as tokens. Give "
                f"[{n_items}, 1, {width}] for a row to each pair, or [1, {n_items}, {width}] for "
                "one to each token."
            )

        of_items = of_items * n_items if is_for_all else of_items
        fits = len(of_items) == n_items and all(
            values.shape in ((width,), (1, width), (count, width))
            for values, count in zip(of_items, counts, strict=True)
        )
        if not fits:
            n_tokens = " to ".join(map(str, sorted({min(counts), max(counts)})))
            token_axis = f"{n_tokens}, " if has_several_tokens(position) else ""
            raise CircuitError(
                f"The values for {site} are {shape}, and its activations in these pairs are "
                f"[{n_items}, {token_axis}{width}]. Give that shape, or [{width}] for one vector "
                "everywhere."
            )
        by_item = zip(self.items, of_items, counts, strict=True)
        return {item: values.expand(count, width) for item, values, count in by_item}


def _of_each_item(site: Site, given: Any) -> tuple[list[Tensor], str]:
    """A tensor for each item, or one for all; and the shape that was given, for messages.

    That is the shape of `activations`, or that without its first axis, or one vector.
    """
    is_listed = isinstance(given, list) and all(isinstance(each, Tensor) for each in given)
    if is_listed or getattr(given, "is_nested", False):
        of_items = [as_tensor(each, site) for each in (given if is_listed else given.unbind())]
        return of_items, f"{len(of_items)} tensors, such as {' '.join(map(shape_of, of_items[:3]))}"
    tensor = as_tensor(given, site)
    has_items = tensor.ndim == 3 or (tensor.ndim == 2 and not has_several_tokens(position_of(site)))
    return list(tensor) if has_items else [tensor], shape_of(tensor)


def _look_up(by_site: Mapping[Site, Any], site: Site) -> Any:
    for key in (site, site.at(None)):
        if key in by_site:
            return by_site[key]
    raise CircuitError(f"to= has no values for {site}. Add that site, as to site_means.")


def _parts_of(model: Model, site: Site) -> list[Site]:
    """The user gives values head by head, where a circuit takes a layer's heads together."""
    if not isinstance(site, Whole):
        return [site]
    assert site.kind is Head, "other wholes are sites themselves"
    return [head.at(position_of(site)) for head in model.heads if head.layer == site.layer]


def _description_of(to: Any) -> str:
    if isinstance(to, Means):
        return "the mean"
    if isinstance(to, Noise):
        return f"their own values plus noise (standard deviation {to.std:g}, seed {to.seed})"
    return "a function of their values" if callable(to) else "given values"
