import gc
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support.browser import chromium
from support.tiny import tiny_module, word_tokenizer


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    longest = ("test_known_answer.py", "test_laws.py", "test_tutorial.py", "test_gpu.py")
    items.sort(key=lambda item: item.path.name not in longest)


@pytest.fixture(scope="session", autouse=True)
def _quick_inner_runs():
    """These tests start pytest hundreds of times, on models too small for threads to help."""
    with pytest.MonkeyPatch.context() as patch:
        # Or else each run would compile every plugin anew.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setattr(sys, "dont_write_bytecode", False)
        # A thread that spins while it waits takes the core of the test beside it.
        patch.setenv("OMP_WAIT_POLICY", "PASSIVE")
        if "PYTEST_XDIST_WORKER" in os.environ:
            torch.set_num_threads(1)
        for name in [name for name in os.environ if name.startswith("PYTEST_XDIST")]:
            patch.delenv(name)
        # Each run collects garbage, and would go through all of torch and transformers for it.
        gc.freeze()
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A folder named `tiny` with a random Llama and its tokenizer."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny_module("llama").save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def stimulus_folder(tmp_path):
    """A copy of the study's stimuli, free to edit."""
    return shutil.copytree(Path(__file__).parents[1] / "fixtures" / "english", tmp_path / "copy")
