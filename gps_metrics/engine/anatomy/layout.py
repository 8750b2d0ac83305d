"""Where each kind of site is in a model. Only this file tells the kinds apart.

A new kind of site is a class in `data/sites.py` and an entry in `ENTRIES`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from gps_metrics.data import sites
from gps_metrics.data.sites import InSite, Position, Site
from gps_metrics.engine.anatomy.architecture import Block, is_norm
from gps_metrics.engine.anatomy.coordinates import Coordinates, coordinates_of
from gps_metrics.engine.anatomy.flows import Carried, Masked, Weighted
from gps_metrics.engine.anatomy.points import (
    AttentionArgument,
    AttentionWeights,
    Input,
    Output,
    Point,
)
from gps_metrics.engine.anatomy.probe import Probe
from gps_metrics.engine.numerics.transfers import Rows, index_for, slice_or_index, to_device
from gps_metrics.engine.request import FINAL_STATE, Blocking, Transform, Unsupported, Weights, Whole

Part = TypeVar("Part")
_SOME_HEADS = "attention heads that feed one projection"


class Stage(IntEnum):
    """When in its layer a site is computed. After the heads, tokens no longer see each other."""

    EMBEDDING = auto()
    HEAD_INPUTS = auto()
    MASKS = auto()
    PATTERNS = auto()
    FLOWS = auto()
    WEIGHTS = auto()
    HEADS = auto()
    AFTER_HEADS = auto()
    LAYER_OUTPUT = auto()
    FINAL_STATE = auto()


# The stages within the attention function that have a row of one width for each token.
WITHIN_ATTENTION = (Stage.HEAD_INPUTS, Stage.MASKS, Stage.FLOWS)
# Those whose rows have a weight for each key.
BY_KEY = (Stage.PATTERNS, Stage.WEIGHTS)


class Entry(NamedTuple):
    """How to find one kind of site in a block."""

    stage: Stage
    # Of a block and a probe, and for a flow also of its source.
    point: Callable[..., Point]
    # Its name in a TransformerLens block, by which the reference finds it on its own. Kinds with
    # the same name and stage are at the same place, unless they have a source.
    lens_hook: str
    # For a kind that is one of a point's equal parts: what they are called, and how many there are.
    parts: tuple[str, Callable[[Block, Probe], int]] | None = None
    # For a module's own output: the kind that a norm makes of it. Without a norm the two are one.
    normed: type[Site] | None = None


def _required(part: Part | None, description: str) -> Part:
    if part is None:
        raise Unsupported(f"that layer has no {description}")
    return part


def _attention(block: Block) -> Any:
    return _required(block.attention, _SOME_HEADS)


def _count_heads(block: Block, _: Probe) -> int:
    _attention(block)
    return block.n_heads


def _down_projection(block: Block) -> Any:
    return _required(block.down_projection, "dense MLP with one projection from its neurons")


def _own_output(module: Any, end: Any) -> Point:
    """`end` is the part whose output is added to the residual stream."""
    if module is None or end is None or not (end is module or is_norm(end)):
        raise Unsupported("that layer has no such module whose output is added to the stream")
    return Output(module)


def _head_input(argument: int, lens_hook: str) -> Entry:
    def point(block: Block, _: Probe) -> Point:
        return AttentionArgument(_attention(block), argument)

    return Entry(Stage.HEAD_INPUTS, point, lens_hook, _HEADS)


def _embedding(block: Block, probe: Probe) -> Point:
    if block.layer is not probe.first_layer:
        raise Unsupported("only the first layer reads the embedding")
    return Input(block.layer, probe.batch_axis(block.layer))


_HEADS = ("heads", _count_heads)
_NEURONS = ("neurons", lambda block, probe: probe.input_width(_down_projection(block)))
_MLP_HIDDEN = Entry(
    Stage.AFTER_HEADS, lambda block, _: Input(_down_projection(block)), "mlp.hook_post"
)

ENTRIES: dict[type[Site], Entry] = {
    sites.Embed: Entry(Stage.EMBEDDING, _embedding, "hook_resid_pre"),
    sites.Query: _head_input(0, "attn.hook_q"),
    sites.Key: _head_input(1, "attn.hook_k"),
    sites.Value: _head_input(2, "attn.hook_v"),
    sites.Pattern: Entry(
        Stage.PATTERNS, lambda block, _: Weighted(_attention(block)), "attn.hook_pattern", _HEADS
    ),
    Weights: Entry(
        Stage.WEIGHTS,
        lambda block, _: AttentionWeights(_attention(block), block.n_heads),
        "attn.hook_pattern",
        _HEADS,
    ),
    Blocking: Entry(
        Stage.MASKS,
        lambda block, _, source: Masked(_attention(block), source),
        "attn.hook_attn_scores",
        _HEADS,
    ),
    sites.Flow: Entry(
        Stage.FLOWS,
        lambda block, _, source: Carried(_attention(block), source),
        "attn.hook_z",
        _HEADS,
    ),
    sites.Head: Entry(
        Stage.HEADS,
        lambda block, _: Input(_required(block.output_projection, _SOME_HEADS)),
        "attn.hook_z",
        _HEADS,
    ),
    sites.AttnOut: Entry(
        Stage.AFTER_HEADS,
        lambda block, _: Output(_required(block.attention_end, _SOME_HEADS)),
        "hook_attn_out",
    ),
    sites.MlpIn: Entry(
        Stage.AFTER_HEADS,
        lambda block, _: Input(_required(block.mlp, "one MLP that reads the residual stream")),
        "mlp.hook_in",
    ),
    sites.MlpOut: Entry(
        Stage.AFTER_HEADS,
        lambda block, _: Output(
            _required(block.mlp_end, "one MLP that adds to the residual stream")
        ),
        "hook_mlp_out",
    ),
    sites.RawAttnOut: Entry(
        Stage.AFTER_HEADS,
        lambda block, _: _own_output(block.attention, block.attention_end),
        "attn.hook_out",
        normed=sites.AttnOut,
    ),
    sites.RawMlpOut: Entry(
        Stage.AFTER_HEADS,
        lambda block, _: _own_output(block.mlp, block.mlp_end),
        "mlp.hook_out",
        normed=sites.MlpOut,
    ),
    sites.MlpHidden: _MLP_HIDDEN,
    sites.Neuron: _MLP_HIDDEN._replace(parts=_NEURONS),
    sites.ResidPost: Entry(
        Stage.LAYER_OUTPUT,
        lambda block, probe: Output(block.layer, probe.batch_axis(block.layer)),
        "hook_resid_post",
    ),
}


@dataclass(frozen=True, eq=False)
class Place:
    """A point in one layer. All of a layer's sites of one kind and source are at one place."""

    layer: int
    stage: Stage
    point: Point
    lens_hook: str
    description: str
    source: Position | None = None


class Address(NamedTuple):
    """A site in one model: its place, and which of that place's equal parts it is.

    A direction or a feature has `coordinates`, which give its values from that part.
    """

    place: Place
    part: int = 0
    n_parts: int = 1
    coordinates: Coordinates | None = None

    def read(self, activation: Tensor, rows: Rows | slice) -> Tensor:
        """The site's values in those rows. `activation` has a row for each token.

        They are a copy, unless `rows` is a slice.
        """
        if isinstance(rows, slice):
            return self.values_in(activation[rows, self._columns(activation)])
        return self.values_in(self._copy_of(activation, slice_or_index(activation, rows)))

    def write(
        self, activation: Tensor, rows: Rows | slice, values: Tensor | Transform, adds: bool = False
    ) -> None:
        """Overwrite the site's values in those rows, or add to them, in place."""
        index = rows if isinstance(rows, slice) else slice_or_index(activation, rows)
        if callable(values) or adds or self.coordinates:
            values = self.edited(self._copy_of(activation, index), values, adds)
        values = to_device(values, activation.device).to(activation.dtype)
        activation[index, self._columns(activation)] = values

    def write_parts(
        self, activation: Tensor, rows: Rows, parts: Rows, values: Tensor | Transform, adds: bool
    ) -> None:
        """`write`, where each row has its own one of the place's `parts`. No two are the same."""
        by_part = activation.unflatten(1, (self.n_parts, -1))
        cells = index_for(activation, rows), index_for(activation, parts)
        if callable(values) or adds:
            values = self.edited(by_part[cells], values, adds)
        by_part[cells] = to_device(values, activation.device).to(activation.dtype)

    def values_in(self, part: Tensor) -> Tensor:
        """The site's values, given the rows of its part."""
        return self.coordinates.of(part) if self.coordinates else part

    def edited(self, part: Tensor, values: Tensor | Transform, adds: bool) -> Tensor:
        """The rows of its part, once the site has those values or has had them added."""
        if self.coordinates:
            return self.coordinates.edited(part, values, adds)
        values = to_device(values(part) if callable(values) else values, part.device)
        return part + values if adds else values

    def _copy_of(self, activation: Tensor, index: slice | Tensor) -> Tensor:
        part = activation[index, self._columns(activation)]
        return part.clone() if isinstance(index, slice) else part

    def _columns(self, activation: Tensor) -> slice:
        # From the activation itself, since heads times head width need not be the hidden size.
        width = activation.shape[1] // self.n_parts
        return slice(self.part * width, (self.part + 1) * width)


class Layout:
    """Maps sites to addresses in one model."""

    def __init__(self, blocks: Sequence[Block], probe: Probe) -> None:
        self.blocks, self._probe = blocks, probe
        self._places: dict[tuple[str, Stage, Position | None], Place] = {}
        final = Input(probe.unembedding), "unembed.hook_in", FINAL_STATE.name
        self.final_state = Place(len(blocks) - 1, Stage.FINAL_STATE, *final)
        self._addresses: dict[Site, Address] = {FINAL_STATE: Address(self.final_state)}

    def address(self, site: Site) -> Address:
        """Where `site` is. Raises `Unsupported`, with the cause, if the model has no such site."""
        if site not in self._addresses:
            self._addresses[site] = self._find(site)
        return self._addresses[site]

    def places_of(self, kind: type[Site]) -> list[Place]:
        """The place of that kind of site in each layer that has one."""
        places = []
        for layer in range(len(self.blocks)):
            try:
                places.append(self._place(kind, layer))
            except Unsupported:
                continue
        return places

    def _find(self, site: Site) -> Address:
        if isinstance(site, Whole):
            _require_among(site.layer, len(self.blocks), "it has layers")
            return Address(self._place(site.kind, site.layer, site.source))
        if isinstance(site, InSite):
            return self.address(site.host)._replace(coordinates=coordinates_of(site))
        entry = _entry_of(type(site))
        _require_among(site.layer, len(self.blocks), "it has layers")
        place = self._place(type(site), site.layer, site.source)
        if entry.parts is None:
            return Address(place)
        noun, count = entry.parts
        n_parts = count(self.blocks[site.layer], self._probe)
        _require_among(site.part, n_parts, f"that layer has {noun}")
        return Address(place, site.part, n_parts)

    def _place(self, kind: type[Site], layer: int, source: Position | None = None) -> Place:
        entry, block = _entry_of(kind), self.blocks[layer]
        lens_hook = f"blocks.{layer}.{entry.lens_hook}"
        if (key := (lens_hook, entry.stage, source)) not in self._places:
            if not self._probe.has_run(block.layer):
                raise Unsupported("that layer does not run on text")
            point = entry.point(block, self._probe, *(() if source is None else [source]))
            description = f"layer {layer}'s {kind.__name__}"
            place = Place(layer, entry.stage, point, lens_hook, description, source)
            if entry.normed and (normed := self._place(entry.normed, layer)).point == point:
                place = normed
            self._places[key] = place
        return self._places[key]


class OutOfRange(Unsupported):
    """A site's layer, or its number within the layer, is not one of the model's."""


def _entry_of(kind: type[Site]) -> Entry:
    if kind not in ENTRIES:
        raise Unsupported(f"{kind.__name__} is not a kind of site that the layout has an entry for")
    return ENTRIES[kind]


def _require_among(index: object, count: int, owner_has: str) -> None:
    if not isinstance(index, Integral):
        raise OutOfRange(f"{owner_has} 0-{count - 1}, and {index!r} is not an int")
    if not 0 <= int(index) < count:
        raise OutOfRange(f"{owner_has} 0-{count - 1}")
