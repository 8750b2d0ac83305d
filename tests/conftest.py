import shutil
from pathlib import Path

import pytest
from browser import chromium
from tiny import tiny_module, word_tokenizer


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
