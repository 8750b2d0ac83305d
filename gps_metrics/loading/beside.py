"""Loading a second model to run beside a first, which may already fill its GPU."""

from functools import partial

from gps_metrics.engine.backend import Backend
from gps_metrics.engine.memory import free_bytes
from gps_metrics.engine.weights.hybrids import streamed_to
from gps_metrics.loading.load import from_checkpoint, load_estimate
from gps_metrics.loading.placement import weight_bytes

# The rest is for both models to work in.
_SHARE_OF_FREE = 0.5


def load_beside(first: Backend, source: str) -> Backend:
    """In the first one's dtype and on its device, so that both round alike, and with any `bos=`.

    Without room there, its weights stay on the host and come to the device a matrix at a time.
    """
    device, dtype = first.module.device, first.module.dtype
    bos = first.encoder.bos if first.encoder.is_bos_chosen else None
    load = partial(from_checkpoint, source, dtype=dtype, engine=first.engine, bos=bos)
    estimate = load_estimate(source, dtype, device)
    is_quantised = estimate.skeleton is None  # such weights cannot be moved one by one
    if is_quantised or weight_bytes(estimate.skeleton) < _SHARE_OF_FREE * free_bytes(device):
        return load(device=device)
    on_host = load(device="cpu", as_stored=estimate.stored == dtype)
    if device.type == "cpu":
        return on_host
    return Backend(
        streamed_to(on_host.module, device),
        on_host.tokenizer,
        source=on_host.source,
        revision=on_host.revision,
        bos=bos,
        # TransformerLens would copy the weights, and so needs them all at once.
        engine="general" if first.engine == "transformer_lens" else first.engine,
    )
