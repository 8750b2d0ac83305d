"""A plugin that writes a line to the file $LOADS for each model that a run loads."""

import json
import os
import weakref
from pathlib import Path

import torch

from gps_metrics.plugin import loading

_weights = []


def pytest_configure():
    load_model = loading.load_model

    def watched(source, **options):
        # Freeing the last model is the plugin's job, so nothing is collected before this count.
        alive = sum(weight() is not None for weight in _weights)
        model = load_model(source, **options)
        _weights.append(weakref.ref(next(model.module.parameters())))
        line = {"model": Path(source).name, "process": os.getpid(), "others alive": alive}
        with Path(os.environ["LOADS"]).open("a") as log:
            print(
                json.dumps(line | {"device": model.device, "threads": torch.get_num_threads()}),
                file=log,
            )
        return model

    loading.load_model = watched


def loads_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
