"""An xdist worker behind a socket on 127.0.0.1, which need not import torch anew."""

import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

from support.processes import run_module


@contextmanager
def remote_worker(folder):
    """It serves one run, and works in `folder`. Gives the flag that selects it."""
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    with NamedTemporaryFile("r") as note, ThreadPoolExecutor() as pool:
        serving = pool.submit(run_module, __name__, note.name, cwd=folder, PYTHONPATH=paths)
        while not (written := note.read()):
            assert not serving.done(), serving.result().stdout
            time.sleep(0.05)
        process, port = map(int, written.split())
        try:
            yield f"--tx=socket=127.0.0.1:{port}//chdir={folder}"
        finally:
            if wait([serving], timeout=1).not_done:
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)


if __name__ == "__main__":
    server = socket.create_server(("127.0.0.1", 0))
    Path(sys.argv[1]).write_text(f"{os.getpid()} {server.getsockname()[1]}")
    socketserver.execmodel = get_execmodel("thread")
    socketserver.startserver(server)
