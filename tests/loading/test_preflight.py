"""The preflight's checks of the machine, on the CPU and on pretend GPUs.
test_before_the_download.py has the Hub's.
"""

import re
import shutil

import pytest
import torch
from support.broken_engine import misread
from support.fake_gpus import fake_gpus

from gps_metrics import preflight


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_machine_is_ready(checkpoint, capsys, dtype):
    assert preflight.main([str(checkpoint), "--device=cpu", f"--dtype={dtype}"]) == 0
    checks = re.findall(r"^ok +(\w+)", capsys.readouterr().out, re.MULTILINE)
    assert checks == ["device", "engines", "access", "memory", "disk"]


@pytest.mark.parametrize(
    ("files", "message"), [("*.safetensors", "no weights"), ("tokenizer*", "tokenizer")]
)
def test_a_folder_that_lacks_a_part_is_not(checkpoint, tmp_path, capsys, files, message):
    folder = shutil.copytree(checkpoint, tmp_path / "model", ignore=shutil.ignore_patterns(files))
    assert preflight.main([str(folder), "--device=cpu"]) == 1
    assert re.search(f"FAILED  access.*{message}", capsys.readouterr().out)


def test_the_engines_run_on_the_named_gpu():
    with fake_gpus(1e9, 1e9) as gpus:
        assert preflight.main(["--device=cuda:1"]) == 0
    assert gpus.peak[0] == 0 < gpus.peak[1]


@pytest.mark.parametrize(
    ("longest", "message"), [(9, "the engines differ"), (99, "cannot be packed, since its")]
)
def test_an_engine_that_is_wrong_there_is_found(monkeypatch, capsys, longest, message):
    misread(monkeypatch, lambda values: 3 * values, lambda length: length <= longest)
    assert preflight.main(["--device=cpu"]) == 1
    assert re.search(f"FAILED  engines: .*a tiny Gemma-3 {message}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("build", "driver", "remedy"),
    [
        (None, 580, "Install a CUDA build"),
        ("13.0", None, "Install NVIDIA's driver, version 580"),
        ("13.0", 550, "needs driver 580, and this machine has 550"),
        ("12.6", 550, "Check its name and driver"),
    ],
)
def test_a_gpu_that_torch_cannot_use_has_its_remedy(monkeypatch, capsys, build, driver, remedy):
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(preflight, "_driver_version", lambda: driver)
    assert preflight.main(["--device=cuda:99"]) == 1
    assert remedy in capsys.readouterr().out
