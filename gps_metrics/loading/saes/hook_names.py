"""The sites that other libraries' names for a model's activations stand for."""

import re
from collections.abc import Callable

from gps_metrics.data.sites import AttnOut, Embed, Head, MlpHidden, MlpOut, ResidPost, Site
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
    # sparsify names a folder for the module whose output it takes.
    "": ResidPost,
    "mlp": MlpOut,
    "attention": AttnOut,
    "self_attn": AttnOut,
    "attn": AttnOut,
    # Gemma Scope 2
    "output": ResidPost,
    "post_feedforward_layernorm.output": MlpOut,
    "self_attn.o_proj.input": _all_heads,
}


def site_named(hook: str, head: int | None = None) -> Site | None:
    """The site, if there is one for that name. `head` narrows a layer's heads down to one."""
    found = _LAYER.fullmatch(hook)
    if not found or found["part"] not in _SITES:
        return None
    site = _SITES[found["part"]](int(found["layer"]))
    return Head(site.layer, head) if isinstance(site, Whole) and head is not None else site
