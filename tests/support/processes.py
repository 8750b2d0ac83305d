"""`python -m` in a new process, which does not spend seconds on importing torch and transformers.

The process is forked from a server that has imported the library's dependencies and done nothing
else. It imports the library itself anew. A test of what gets imported needs `subprocess`.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from tempfile import NamedTemporaryFile
from unittest import mock

import huggingface_hub.constants
import torch

PRELOADED = [
    "altair",
    "hypothesis",
    "pandas",
    "pytest",
    "scipy.stats",
    "transformer_lens.model_bridge",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]
# Taken before any test has changed it. A thread that spins takes the core of the test beside it.
_SERVER_ENVIRONMENT = os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}
_HAS_GPU = torch.cuda.is_available()


def run_module(module, *args, cwd=".", **environment):
    """As `subprocess.run` of `python -m module *args`, with stderr in the result's `stdout`."""
    args, environment = list(map(str, args)), os.environ | environment
    if not _can_fork(environment):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [sys.executable, "-m", module, *args]
        return subprocess.run(command, cwd=cwd, env=environment, **output)
    with NamedTemporaryFile("r") as output:
        details = module, args, Path(cwd).resolve(), environment, output.name
        process = _server().Process(target=_become, args=details)
        process.start()
        try:
            process.join()
        finally:
            process.kill()  # if the test was interrupted
        return subprocess.CompletedProcess([module, *args], process.exitcode, output.read())


def _can_fork(environment):
    """The Hub's client reads its settings when imported, and a GPU's driver survives no fork."""

    def hub_settings(variables):
        names = {name for name in variables if name.startswith("HF_")} - {"HF_HUB_OFFLINE"}
        return {name: variables[name] for name in names}

    is_same_hub = hub_settings(environment) == hub_settings(_SERVER_ENVIRONMENT)
    return is_same_hub and sys.platform == "linux" and not _HAS_GPU


@cache
def _server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with mock.patch.dict(os.environ, _SERVER_ENVIRONMENT, clear=True):
        forkserver.ensure_running()
    return context


def _become(module, args, cwd, environment, output):
    gc.freeze()  # or else each collection would go through all that is preloaded
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    with Path(output).open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    huggingface_hub.constants.HF_HUB_OFFLINE = environment.get("HF_HUB_OFFLINE", "0") != "0"
    if "OMP_NUM_THREADS" in environment:
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    sys.dont_write_bytecode = bool(environment.get("PYTHONDONTWRITEBYTECODE"))
    sys.path[:0] = [str(cwd), *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = [module, *args]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
