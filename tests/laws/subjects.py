"""The models, sites and prompts that the laws are tried on."""

import copy
import os
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import torch
from support.reference import HEAD_INPUTS, HEADS, LAYERS, Reference, Spot
from support.reference_texts import SUFFIX, Text
from support.tiny import suffix_tokenizer

import gps_metrics as gps
from benchmarks.families.tiny_models import WORDS, tiny_module
from gps_metrics.engine.saes.activation_functions import relu
from gps_metrics.engine.saes.autoencoders import Encoding, StoredSae

HYBRID = "hybrid"
# Where the library's models are. The reference is always on the CPU.
DEVICE = os.environ.get("LAWS_DEVICE", "cpu")


def tokens_of(text):
    return suffix_tokenizer().encode(str(text))


@cache
def models(family, dtype, version):
    """The library's model, and the reference with the same weights in float32."""
    if version == HYBRID:
        return _hybrids(family, dtype)
    windows = {"sliding_window": 3} if "gemma" in family else {}
    module = tiny_module(family, num_hidden_layers=LAYERS, **windows)
    for weight in module.parameters():
        weight.data += 0.03 * version * torch.randn_like(weight)
        weight.data = weight.data.to(getattr(torch, dtype))
    reference = Reference(copy.deepcopy(module).float())
    return gps.load_model(module.to(DEVICE), suffix_tokenizer()), reference


def _hybrids(family, dtype):
    """Version 0, with the weights of version 1 in layer 1."""
    (new, reference), (old, _) = (models(family, dtype, version) for version in (0, 1))
    by_hand = copy.deepcopy(reference.module)
    of_layer = {name: x for name, x in old.module.state_dict().items() if ".1." in name}
    by_hand.load_state_dict(of_layer, strict=False)
    return new.with_weights(old, ["L1attn", "L1mlp"]), Reference(by_hand)


def seeded(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Site(NamedTuple):
    name: str
    spot: Spot
    width: int

    @property
    def ours(self):
        """As the library has it."""
        site = gps.parse_site(self.name)
        if self.spot.decoder:
            return gps.Feature(_sae_with(site, self.spot.vector, self.spot.decoder), 1)
        return gps.Direction(site, self.spot.vector) if self.spot.vector else site


@cache
@torch.inference_mode(False)
def _sae_with(site, encoder, decoder):
    """Its feature 1 has those vectors. Some are as a file gives them, and some a user's object."""
    w_enc, w_dec = seeded(0, len(encoder), 3), seeded(1, 3, len(decoder))
    w_enc[:, 1], w_dec[1] = torch.tensor(encoder), torch.tensor(decoder)
    if encoder[0] > 0:
        w_enc, w_dec = w_enc.requires_grad_(), w_dec.requires_grad_()  # as a module's do
        own = SimpleNamespace(encode=lambda x: (x @ w_enc).relu(), decode=lambda x: x @ w_dec + 1)
        return gps.load_sae(own, site)
    weights = {"w_enc": w_enc, "w_dec": w_dec, "b_enc": torch.zeros(3), "b_dec": w_dec[0]}
    return StoredSae("drawn", site, weights, Encoding(relu, subtracts_decoder_bias=False))


def head(layer, number):
    return Site(f"L{layer}H{number}", Spot("heads", layer, (number, HEADS)), 8)


def head_input(layer, number, point):
    return Site(f"L{layer}H{number}{point}", Spot(point, layer, (number, HEADS)), 8)


def whole(point, layer):
    name = {"embed": "embed", "hidden": f"L{layer}mlp_hidden"}.get(point, f"L{layer}{point}")
    return Site(name, Spot(point, layer), 32)


EMBED = whole("embed", 0)
NODES = [head(n, number) for n in range(LAYERS) for number in range(HEADS)]
NODES += [whole("mlp", n) for n in range(LAYERS)]


def draw_receivers(layer, draw):
    """Where a path can end."""
    into_a_head = head_input(layer, draw.randrange(HEADS), draw.choice(HEAD_INPUTS))
    return [into_a_head, whole("mlp_in", layer)]


@cache
def _sample_activations(family):
    return models(family, "float32", 0)[1].run([0])[1]


def draw_site(family, draw, raw=False):
    """`draw` is a seeded `random.Random`. With `raw`, it may be an output before its norm."""
    activations = _sample_activations(family)
    layer, n_neurons = draw.randrange(LAYERS), activations["hidden", 0].shape[1]
    neuron = draw.randrange(n_neurons)
    sites = [
        EMBED,
        head(layer, draw.randrange(HEADS)),
        head(layer, draw.randrange(HEADS)),
        *(whole(point, layer) for point in ("attn", "mlp", "resid")),
        *([] if family == "bloom" else [whole("mlp_in", layer)]),
        whole("hidden", layer)._replace(width=n_neurons),
        Site(f"L{layer}N{neuron}", Spot("hidden", layer, (neuron, n_neurons)), 1),
    ]
    if raw and ("attn_raw", layer) in activations:
        sites += [whole("attn_raw", layer), whole("mlp_raw", layer)]
    site = draw.choice(sites)
    if site.width > 1 and (chance := draw.random()) < 0.3:
        vector, decoder = map(tuple, (seeded(neuron, 2, site.width) / site.width**0.5).tolist())
        spot = site.spot._replace(vector=vector, decoder=decoder if chance > 0.15 else None)
        return Site(site.name, spot, 1)
    return site


def draw_sites(family, draw, most, raw=False):
    """At different points, so that their order cannot matter."""
    drawn = [draw_site(family, draw, raw) for _ in range(draw.randint(1, most))]
    return list({site.spot[:2]: site for site in drawn}.values())


def draw_texts(draw, lengths):
    """Pairs whose prompts have a few words in common, and differ in the named one."""
    shared = [draw.choice(WORDS[3:9]) for _ in range(5)]
    opening = [draw.choice(WORDS[3:9]) for _ in range(draw.choice([0, 0, 2]))]

    def text(names):
        words = [word if draw.random() < 0.7 else draw.choice(WORDS[3:9]) for word in shared]
        words[1] = draw.choice(names)
        if lengths == "equal":
            return Text((*opening, *words), len(opening) + 1)
        words = [word + SUFFIX * (draw.random() < 0.25) for word in words]
        before, after = opening + words[: draw.randint(0, 1)], words[draw.randint(2, 4) :]
        return Text((*before, words[1], *after), len(before))

    return [(text(WORDS[10 + 2 * n :][:2]), text(WORDS[20:30])) for n in range(draw.randint(1, 3))]
