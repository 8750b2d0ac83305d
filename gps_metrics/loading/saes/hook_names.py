"""The sites that other libraries' names for a model's activations stand for."""

import re
from collections.abc import Callable

from gps_metrics.data.sites import (
    AttnOut,
    Embed,
    Head,
    MlpHidden,
    MlpOut,
    RawAttnOut,
    RawMlpOut,
    ResidPost,
    Site,
)
from gps_metrics.engine.request import Whole

_LAYER = re.compile(r"(?:[\w.]+\.)?(?:blocks|layers|h)\.(?P<layer>\d+)\.?(?P<part>.*)")


def _entering(layer: int) -> Site:
    return ResidPost(layer - 1) if layer else Embed()


def _all_heads(layer: int) -> Site:
    return Whole(layer, Head)


_SITES: dict[str, Callable[[int], Site]] = {
    # SAELens has TransformerLens's names.
    "hook_resid_pre": _entering,
    "hook_resid_post": ResidPost,
    "hook_attn_out": AttnOut,
    "hook_mlp_out": MlpOut,
    "mlp.hook_post": MlpHidden,
    "attn.hook_z": _all_heads,
    "attn.hook_out": RawAttnOut,
    "mlp.hook_out": RawMlpOut,
    # sparsify names a folder for the module whose output it takes.
    "": ResidPost,
    "mlp": RawMlpOut,
    "attention": RawAttnOut,
    "self_attn": RawAttnOut,
    "attn": RawAttnOut,
    "post_feedforward_layernorm": MlpOut,
    # Gemma Scope 2
    "output": ResidPost,
    "post_feedforward_layernorm.output": MlpOut,
    "self_attn.o_proj.input": _all_heads,
}


_BEFORE_NORM = {AttnOut: RawAttnOut, MlpOut: RawMlpOut}


def before_norm(site: Site) -> Site | None:
    """For what attention or an MLP adds to the stream, that module's own output."""
    kind = _BEFORE_NORM.get(type(site))
    return kind(site.layer) if kind else None


def names_a_layer(hook: str) -> bool:
    """Whether it is such a name, even of a place that is no site here."""
    return bool(_LAYER.fullmatch(hook))


def site_named(hook: str, head: int | None = None) -> Site | None:
    """The site, if there is one for that name. `head` narrows a layer's heads down to one."""
    found = _LAYER.fullmatch(hook)
    if not found or found["part"] not in _SITES:
        return None
    site = _SITES[found["part"]](int(found["layer"]))
    return Head(site.layer, head) if isinstance(site, Whole) and head is not None else site
