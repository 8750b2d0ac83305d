"""Ways to break the packed executor that its own check does not notice.

As a plugin, it has the model named "broken" read residuals one token too early.
"""

import pytest

from gps_metrics.engine.anatomy.layout import Stage
from gps_metrics.engine.executors.packed.unpatched import ActivationCache
from gps_metrics.engine.executors.self_check import SAMPLE_TOKENS

_read = ActivationCache.read


def misread(monkeypatch, change, at_length=lambda length: length != SAMPLE_TOKENS):
    """Apply `change` to what is read at sites, in prompts of those lengths."""

    def read(self, prompt, address, indices):
        is_wrong = at_length(len(prompt)) and address.place.stage != Stage.FINAL_STATE
        values = _read(self, prompt, address, indices)
        return change(values) if is_wrong else values

    monkeypatch.setattr(ActivationCache, "read", read)


@pytest.fixture(autouse=True)
def _break_the_engine(request, monkeypatch):
    def forgetting_bos(self, prompt, address, indices):
        is_wrong = address.place.stage == Stage.LAYER_OUTPUT and len(prompt) > SAMPLE_TOKENS
        return _read(self, prompt, address, [index - is_wrong for index in indices])

    if "broken" in request.node.name:
        monkeypatch.setattr(ActivationCache, "read", forgetting_bos)
