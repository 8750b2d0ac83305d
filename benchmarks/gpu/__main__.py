"""Check the library on a GPU, and time it at the shape of a Gemma-3.

    python -m benchmarks.gpu

It needs no network, no weights and no installed copy of this package. Each part runs in a process
of its own, so one that fails stops no other. Random weights give cost and exactness, and no result
about gemma-3.
"""

import argparse
import json
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.gpu.parts import PARTS, ROOT, run_part
from benchmarks.random_gemma import SHAPES
from gps_metrics import CircuitError
from gps_metrics.data.model_names import slug
from gps_metrics.loading.hardware import choose_device
from gps_metrics.verdicts.versions import installed_versions

_NO_RESULT = "The weights are random or planted, so nothing here is a result about gemma-3."


def main(arguments: list[str] | None = None) -> int:
    """The exit code: 1 if any part that was asked for failed."""
    options = _parser().parse_args(arguments)
    try:
        device = choose_device(options.device)
    except CircuitError as error:
        sys.exit(str(error).replace("--circuit-", "--"))
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    file = options.out / f"{slug(card)}.json"
    # Parts may be run in several goes. Each says for itself what it ran on.
    parts = json.loads(file.read_text(encoding="utf-8"))["parts"] if file.exists() else {}
    provenance = {
        "commit": options.commit or _commit(),
        "shape": options.shape,
        "versions": installed_versions() | {"cuda": torch.version.cuda},
    }
    options.out.mkdir(parents=True, exist_ok=True)
    asked = options.only or list(PARTS)
    for name in asked:
        started, clock = datetime.now(UTC).isoformat(timespec="seconds"), time.perf_counter()
        with TemporaryDirectory() as folder:
            result = run_part(name, str(device), options.shape, Path(folder), options.seconds)
        elapsed = round(time.perf_counter() - clock)
        parts[name] = result | {"started": started, "seconds_in_all": elapsed} | provenance
        record = {"card": card, "note": _NO_RESULT, "parts": parts}
        file.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        print(_summary(name, parts[name]), flush=True)
    print(f"record: {file}")
    return int(not all(parts[name]["passed"] for name in asked))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--device", default="cuda:0", help="one device (default: %(default)s)")
    add("--shape", choices=SHAPES, default="27b", help='"tiny" rehearses, with a few of the tests')
    add("--only", choices=PARTS, nargs="+", help="these parts; the record keeps its others")
    add("--seconds", type=float, default=470, help="a part's limit (default: %(default)s)")
    add("--out", type=Path, default=ROOT / "reports" / "gpu", help="default: reports/gpu")
    add("--commit", help="for a copy of the project that git does not know")
    return parser


def _commit() -> str | None:
    """With "-dirty" after it, if a tracked file has changed."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _summary(name: str, part: dict[str, Any]) -> str:
    verdict = "passed" if part["passed"] else "FAILED"
    line = f"{verdict:<8}{name:<14}{part['seconds_in_all']:>4} s   {part['summary']}"
    return "\n".join([line, *part.get("output", [])])


if __name__ == "__main__":
    sys.exit(main())
