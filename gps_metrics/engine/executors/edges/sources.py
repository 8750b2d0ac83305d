"""What the sources of edges write in a pass: as they are, and ablated."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from gps_metrics.engine.anatomy.layout import Layout, Place
from gps_metrics.engine.executors.general.forward_pass import Pass
from gps_metrics.engine.executors.general.runs import RequestHooks
from gps_metrics.engine.numerics.transfers import index_for, to_device
from gps_metrics.engine.request import Edit, Request


class SourceAblations:
    """Each request edits every source. Where those edits are plain values, one write makes all."""

    def __init__(
        self, layout: Layout, requests: Sequence[Request], run: Pass, requested: RequestHooks
    ) -> None:
        self._layout, self._requested, self._start = layout, requested, run.start
        self._edits: dict[Place, list[tuple[int, Edit]]] = defaultdict(list)
        for row, request in enumerate(requests):
            for edit in request.edits:
                self._edits[layout.address(edit.site).place].append((row, edit))

    def present_and_ablated(self, place: Place, output: Tensor) -> tuple[Tensor, Tensor]:
        """Both are [prompt, token, feature], in float32."""
        # A copy, since some layers go on to add to it in place.
        present, edits = output.to(torch.float32, copy=True), self._edits[place]
        n_prompts, n_tokens, width = present.shape
        tokens = [row * n_tokens + i - self._start for row, edit in edits for i in edit.indices]
        plain = [
            edit.values
            for _, edit in edits
            if isinstance(edit.values, Tensor)
            and edit.values.shape == (len(edit.indices), width)
            and not edit.adds
        ]
        are_alike = len(plain) == len(edits) and len({each.device for each in plain}) == 1
        if not (are_alike and len(set(tokens)) == len(tokens)):
            return present, self._requested.edited(place, present)
        ablated = to_device(torch.cat(plain), present.device).float()
        if tokens != list(range(n_prompts * n_tokens)):
            ablated = present.flatten(0, 1).index_copy(0, index_for(present, tokens), ablated)
        return present, ablated.view(present.shape)
