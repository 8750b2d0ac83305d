"""Progress bars."""

import os
from typing import Any

from tqdm.auto import tqdm

# Where they are drawn; None is stderr. The pytest plugin points it past pytest's capture.
stream: Any = None


def progress_bar(label: str, total: int) -> tqdm:
    """A bar with the time left, once work has taken a few seconds. A log gets a few lines."""
    live = stream is None or stream.isatty()
    return tqdm(
        desc=label,
        total=total,
        file=stream,
        disable="PYTEST_XDIST_WORKER" in os.environ,
        delay=3 if live else 20,
        mininterval=0.5 if live else 20,
        maxinterval=60,
        smoothing=0,
        leave=False,
        bar_format="{desc}: {percentage:3.0f}% {bar:20} {n:.0f}/{total_fmt}, {remaining} left",
    )
