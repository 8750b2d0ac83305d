"""A patch done the plain way, with hooks on whole forward passes, to check an engine's answer
against.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from gps_metrics import Head, Model, Pair
from gps_metrics.data.inputs.pairs import Side
from gps_metrics.data.sites import Site
from gps_metrics.engine.anatomy.architecture import blocks_of
from gps_metrics.engine.anatomy.points import first_tensor
from gps_metrics.engine.executors.passes import plain_logits
from gps_metrics.engine.numerics.settings import measuring
from gps_metrics.experiments.harness.arguments import position_of


def plain_shift(
    model: Model, pair: Pair, sites: Sequence[Site], donor: Side | None, into: Side
) -> float:
    """The change in the logit difference, when the sites get the donor's activations or, with none,
    zeros.
    """
    taken: dict[Site, Tensor] = {}
    if donor:
        _score(model, pair, donor, sites, lambda site, cell: taken.update({site: cell.clone()}))
    patched = _score(
        model,
        pair,
        into,
        sites,
        lambda site, cell: cell.copy_(taken[site]) if donor else cell.zero_(),
    )
    return patched - _score(model, pair, into, [], lambda *_: None)


def _score(
    model: Model,
    pair: Pair,
    side: Side,
    sites: Sequence[Site],
    visit: Callable[[Site, Tensor], Any],
) -> float:
    (item,), layers = model.backend.encode(pair), blocks_of(model.module)

    def hook(site: Site, _: Any, inputs: tuple[Tensor], output: Any = None) -> None:
        (index,) = item.indices(position_of(site), side)
        if isinstance(site, Head):
            visit(site, inputs[0][0, index].view(model.n_heads, -1)[site.head])
        else:
            visit(site, first_tensor(output)[0, index])

    with measuring(model.module), ExitStack() as hooks:
        for site in sites:
            block: Any = layers[site.layer]
            is_head = isinstance(site, Head)
            register = (
                block.output_projection.register_forward_pre_hook
                if is_head
                else block.layer.register_forward_hook
            )
            hooks.enter_context(register(partial(hook, site)))
        (logits,) = plain_logits(model.module, item.prompt(side))
    ((answer,),), ((foil,),) = item.answers_and_foils
    return float(logits[answer] - logits[foil])
