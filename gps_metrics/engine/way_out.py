"""From any layer's output to the final state that it would give as the last layer's.

In most families the way out is the final norm alone, which then takes all rows in one call. In the
others the model itself runs, with the rows put in place of its last layer's.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import ResidPost, Site
from gps_metrics.engine.anatomy.architecture import final_norm
from gps_metrics.engine.anatomy.user_hooks import first_users_part
from gps_metrics.engine.backend import Backend
from gps_metrics.engine.executors.trials import Trials
from gps_metrics.engine.numerics.transfers import to_device
from gps_metrics.engine.reading import Tokens, read_all
from gps_metrics.engine.request import (
    FINAL_STATE,
    Edit,
    Prompt,
    Readout,
    Request,
    Runs,
    Unsupported,
)

# As a share of a final state's length.
_ROUNDING = 0.05


class WayOut:
    """For the outputs of those `layers`, in one experiment, which uses the `needed` sites."""

    def __init__(self, backend: Backend, layers: Sequence[Site]) -> None:
        self._backend, self._layers = backend, layers
        self._last_layer = ResidPost(backend.n_layers - 1)
        self.needed = list(dict.fromkeys([*layers, self._last_layer]))
        self._way: Callable[[Runs, Sequence[Tokens]], Tensor] | None = None

    def final_states(self, runs: Runs, asked: Sequence[Tokens]) -> Tensor:
        """[layer, token, feature], for each of the tokens in turn."""
        self._way = self._way or self._tried_on(runs, asked[0][0])
        return self._way(runs, asked)

    def _tried_on(self, runs: Runs, prompt: Prompt) -> Callable[[Runs, Sequence[Tokens]], Tensor]:
        # The user's code may be written for whole prompts.
        is_hooked = first_users_part(self._backend.module)
        if not is_hooked and Trials().passes("norm", partial(self._try_norm, runs, prompt)):
            return self._by_norm
        self._require_one_way_out(runs, prompt)
        return self._by_passes

    def _by_norm(self, runs: Runs, asked: Sequence[Tokens]) -> Tensor:
        outputs = {layer: read_all(runs, layer, asked) for layer in self.needed}
        device = outputs[self._last_layer].device
        streams = torch.stack([to_device(outputs[layer], device) for layer in self._layers])
        return final_norm(self._backend.module)(streams)

    def _by_passes(self, runs: Runs, asked: Sequence[Tokens]) -> Tensor:
        requests = [
            self._as_last_output(runs.read(prompt, layer, indices), prompt, indices)
            for layer in self._layers
            for prompt, indices in asked
        ]
        states = torch.cat([states for (states,) in runs.answer(requests)])
        return states.unflatten(0, (len(self._layers), -1))

    def _as_last_output(self, rows: Tensor, prompt: Prompt, indices: Sequence[int]) -> Request:
        edit = Edit(self._last_layer, indices, rows)
        return Request(prompt, [Readout(FINAL_STATE, indices)], [edit])

    def _try_norm(self, runs: Runs, prompt: Prompt) -> None:
        """It is the same arithmetic on the same rows, so only the last bits may differ."""
        every_token = range(len(prompt))
        stream = runs.read(prompt, self._last_layer, every_token)
        (normed,) = final_norm(self._backend.module)(stream[None])
        states = runs.read(prompt, FINAL_STATE, every_token)
        if not normed.allclose(states, rtol=2 * torch.finfo(states.dtype).eps, atol=1e-5):
            raise Unsupported("its final state is not the norm of its last layer's output")

    def _require_one_way_out(self, runs: Runs, prompt: Prompt) -> None:
        """Given the first token's last output, the last token must get its final state."""
        first = runs.read(prompt, self._last_layer, [0])
        ((state,),) = runs.answer([self._as_last_output(first, prompt, [len(prompt) - 1])])
        expected = runs.read(prompt, FINAL_STATE, [0]).float()
        if (state - expected).norm() > _ROUNDING * expected.norm():
            raise CircuitError(
                f"{self._backend.source}: its prediction depends on more than its last layer's"
                " output at that token, so it has no logit lens. Patch its layers with sweep"
                " instead."
            )
