"""Has SAELens and sparsify write the small SAEs in this folder, and say what they compute.

Both are in the `dev` extra. The committed files are from sae-lens 6.61.5 and eai-sparsify 1.3.3,
and so go on testing those versions' formats. Their weights are random.
"""

import os
from pathlib import Path

import torch
from safetensors.torch import save_file

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"

import sae_lens
import sparsify

HERE = Path(__file__).parent
WIDTH, FEATURES, CHANGED = 32, 12, 3
# By folder: SAELens's name for the architecture, and its settings.
SAE_LENS = {
    "standard": ("Standard", {}),
    "without_bias": ("Standard", {"apply_b_dec_to_input": False}),
    "layer_norm": ("Standard", {"normalize_activations": "layer_norm"}),
    "constant_norm": ("Standard", {"normalize_activations": "constant_norm_rescale"}),
    "topk": ("TopK", {"k": 4}),
    "topk_rescaled": ("TopK", {"k": 4, "rescale_acts_by_decoder_norm": True}),
    "jumprelu": ("JumpReLU", {}),
    "gated": ("Gated", {}),
}


def randomised(sae):
    for name, weight in sae.named_parameters():
        weight.data = (
            torch.rand_like(weight) if name == "threshold" else torch.randn_like(weight) / 3
        )
    return sae


def outputs(name, encode, decode, inputs):
    """Its features, their decoding, and that with one feature raised by 1."""
    features = encode(inputs)
    decoded = decode(features)
    raised = decode(encode(inputs) + (torch.arange(FEATURES) == CHANGED))
    return {f"{name}:features": features, f"{name}:decoded": decoded, f"{name}:raised": raised}


@torch.no_grad()
def main():
    torch.manual_seed(0)
    inputs = 2 * torch.randn(4, WIDTH) + 0.5
    expected = {"inputs": inputs}
    for name, (kind, settings) in SAE_LENS.items():
        metadata = sae_lens.saes.sae.SAEMetadata(hook_name="blocks.2.hook_resid_pre")
        config = getattr(sae_lens, f"{kind}SAEConfig")(
            WIDTH, FEATURES, metadata=metadata, **settings
        )
        randomised(getattr(sae_lens, f"{kind}SAE")(config)).save_model(HERE / "sae_lens" / name)
        sae = sae_lens.SAE.load_from_disk(HERE / "sae_lens" / name)
        expected |= outputs(f"sae_lens/{name}", sae.encode, sae.decode, inputs)

    for folder, activation in {
        "sparsify/layers.1": "topk",
        "sparsify/layers.2": "groupmax",
    }.items():
        config = sparsify.SaeConfig(activation=activation, num_latents=FEATURES, k=4)
        randomised(sparsify.Sae(WIDTH, config)).save_to_disk(HERE / folder)
        sae = sparsify.Sae.load_from_disk(HERE / folder)

        def encode(rows, sae=sae):
            values, numbers, _ = sae.encode(rows)
            return torch.zeros(len(rows), FEATURES).scatter(1, numbers, values)

        def decode(features, sae=sae):
            return sae.decode(features, torch.arange(FEATURES).repeat(len(features), 1))

        expected |= outputs(folder, encode, decode, inputs)
    save_file(expected, HERE / "expected.safetensors")


if __name__ == "__main__":
    main()
