"""Run the same cells on the fast engine and on its peers, on the CPU, and check that the answers
agree.

python -m benchmarks.side_by_side --json=speed.json
"""

import argparse
import json
import multiprocessing
import platform
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.meters import ROUNDING, counting, peak_resident, product_rate, timed
from benchmarks.peers.common import Peer, Prompts
from benchmarks.workloads import WORKLOADS, Workload, spread
from gps_metrics import Model, Pair, sweep
from gps_metrics.data.sites import Site
from gps_metrics.engine.executors.general.executor import GeneralExecutor
from gps_metrics.loading.placement import weight_bytes

FAST, HOOKS = "gps_metrics", "hooks and a cache"
GENERAL, CACHE_ALONE, EDITED = "its general executor", "with the cache alone", "and with_edits"


def fast_shifts(model: Model, pairs: Sequence[Pair], sites: Sequence[Site]) -> Tensor:
    measured = sweep(model, pairs, sites, unit="logits")
    return torch.tensor([list(measured[site].by_item.values()) for site in sites])


def scaling(work: Workload) -> list[dict[str, float]]:
    """A few sites on a tenth of the pairs, and then on all."""
    sites, found = spread(15, work.sites), []
    fast_shifts(work.model, work.pairs[:1], sites)  # the executors' self-checks
    for pairs in (work.pairs[::10], work.pairs):
        seconds, _ = timed(partial(fast_shifts, work.model, pairs, sites))
        found.append({"pairs": len(pairs), "seconds": seconds, "peak_gb": peak_resident() / 1e9})
    return found


def general_cells(work: Workload, pairs: Sequence[Pair]) -> dict[str, tuple[float, Tensor]]:
    """The general executor's seconds for a cell, and its answers at the workload's cached sample.

    Without skipping layers a site's depth costs nothing, so that is timed on the sample alone.
    """
    model, sample = work.model.with_engine("general"), work.cached_sample
    in_sample = [work.sites.index(site) for site in sample]
    # It makes its edit in every pass, and its answers are still those of the others.
    edited = model.with_edits({model.layers[model.n_layers // 2]: lambda x: x + 0})
    fast_shifts(model, pairs[:1], sample[-16:])  # the trials that all sites share

    def cell(variant: Model, sites: Sequence[Site]) -> tuple[float, Tensor]:
        seconds, shifts = timed(partial(fast_shifts, variant, pairs, sites))
        return seconds / shifts.numel(), shifts if sites is sample else shifts[in_sample]

    cells = {GENERAL: cell(model, work.sites)}
    if work.tries_edits:
        cells[EDITED] = cell(edited, work.sites)
    with mock.patch.object(GeneralExecutor, "_layers_to_skip", return_value=None):
        return cells | {CACHE_ALONE: cell(model, sample)}


@torch.no_grad()
def compare(
    work: Workload, peers: Mapping[str, type[Peer]], rounds: int, n_pairs: int = 2
) -> dict[str, Any]:
    """Contenders take turns in each round, so that a machine's slow spell hits them all."""
    model, sites, pairs = work.model, work.sites, work.pairs[:n_pairs]
    result: dict[str, Any] = {"model": model.source, "dtype": model.dtype, "scaling": scaling(work)}
    seen: dict[str, list[float]] = defaultdict(list)
    rows: dict[str, dict[str, Any]] = {FAST: {"cells_timed": len(sites) * len(pairs)}}
    slow = work.pairs[: work.slow_sample[0]], spread(work.slow_sample[1], sites)
    loaded: dict[str, Peer] = {}
    for _ in range(rounds):
        before = product_rate(model.module)
        with counting(model.module) as products:
            seconds, expected = timed(partial(fast_shifts, model, pairs, sites))
        rate = (before + product_rate(model.module)) / 2
        seen[FAST].append(seconds / expected.numel())
        seen["product_gflops"].append(rate / 1e9)
        seen["share_of_product_rate"].append(products.operations / seconds / rate)
        seen["share_of_time_in_products"].append(products.seconds / seconds)
        result.setdefault("peak_gb", peak_resident() / 1e9)  # before any peer is loaded
        strongest = [sites[int(expected.abs().amax(dim=1).argmax())]]

        in_sample = expected[[sites.index(site) for site in work.cached_sample]]
        for name, (seconds, shifts) in general_cells(work, pairs).items():
            seen[name].append(seconds)
            n_timed = (shifts if name == CACHE_ALONE else expected).numel()
            error = (shifts - in_sample).abs().max()
            rows[name] = {"cells_timed": n_timed, "largest_difference": float(error)}

        for name, kind in peers.items():
            own, sample = (pairs, work.cached_sample) if name == HOOKS else slow
            peer = loaded[name] = loaded.get(name) or kind(model.module, Prompts.of(model, own))
            once, _ = timed(partial(peer.prepare, sites))
            # Untimed: it warms the peer up, and agreement where there is no effect would say
            # nothing.
            loud = peer.shifts(strongest)
            seconds, shifts = timed(partial(peer.shifts, sample))
            seen[name].append((once / len(sites) + seconds / len(sample)) / len(own))
            if name not in rows:
                ours = (
                    expected[[sites.index(site) for site in strongest + sample]]
                    if own is pairs
                    else fast_shifts(model, own, strongest + sample)
                )
                error = (torch.cat([loud, shifts]) - ours).abs().max()
                rows[name] = {"cells_timed": shifts.numel(), "largest_difference": float(error)}

    for name, row in rows.items():
        row["ms_per_cell_by_round"] = [1000 * seconds for seconds in seen.pop(name)]
        row["ms_per_cell"] = median(row["ms_per_cell_by_round"])
    effect, bound = float(expected.abs().max()), ROUNDING[model.dtype]
    return result | {
        "sites": len(sites),
        "pairs": len(pairs),
        "tokens": [len(item.prompt("corrupted")) for item in model.backend.encode(pairs)],
        "weights_gb": weight_bytes(model.module) / 1e9,
        **{name: median(values) for name, values in seen.items()},
        "contenders": rows,
        "largest_effect": effect,
        "agrees": all(
            rows[name]["largest_difference"] <= bound < effect for name in rows if name != FAST
        ),
    }


def table(name: str, result: dict[str, Any]) -> str:
    lines = [
        "",
        "{name}: {model}, {dtype}, {sites} sites on {pairs} pairs of {tokens} tokens".format(
            name=name, **result
        ),
        f"{'':<22}{'ms a cell':>10}{'ratio':>8}{'cells timed':>13}{'largest difference':>20}",
    ]
    for contender, row in result["contenders"].items():
        ratio = row["ms_per_cell"] / result["contenders"][FAST]["ms_per_cell"]
        error = f"{row['largest_difference']:.2g}" if contender != FAST else ""
        lines.append(
            f"{contender:<22}{row['ms_per_cell']:>10.1f}{ratio:>8.1f}{row['cells_timed']:>13}{error:>20}"
        )
    lines += [
        (
            f"the answers {'agree' if result['agrees'] else 'ARE NOT SEEN TO AGREE'}; "
            f"the largest effect is {result['largest_effect']:.2g} logits"
        ),
        "{share_of_product_rate:.0%} of the matrix-product rate of {product_gflops:.0f} GFLOP/s; "
        "{share_of_time_in_products:.0%} of the time is in products".format(**result),
        "peak memory {peak_gb:.2f} GB, for {weights_gb:.2f} GB of weights".format(**result),
        "; ".join(
            "{pairs} pairs: {seconds:.2f} s, {peak_gb:.2f} GB".format(**each)
            for each in result["scaling"]
        ),
    ]
    return "\n".join(lines)


def run(name: str, rounds: int, n_pairs: int) -> dict[str, Any]:
    from benchmarks.peers.with_hooks import WithHooks
    from benchmarks.peers.with_lens import WithLens
    from benchmarks.peers.with_nnsight import WithNnsight

    return compare(
        WORKLOADS[name](),
        {"TransformerLens": WithLens, "nnsight": WithNnsight, HOOKS: WithHooks},
        rounds,
        n_pairs,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only", action="append", choices=WORKLOADS, help="a workload; repeatable (default: all)"
    )
    parser.add_argument(
        "--rounds",
        type=int,
        choices=range(1, 10),
        default=3,
        help="the median is shown (default: 3)",
    )
    parser.add_argument(
        "--pairs", type=int, default=2, help="on which every site is run (default: 2)"
    )
    parser.add_argument(
        "--json", type=Path, default=Path("reports/speed/speed.json"), help="default: %(default)s"
    )
    options = parser.parse_args()
    if not find_spec("nnsight"):
        sys.exit(
            'nnsight is one of the peers, and is not installed. Run: pip install ".[benchmark]"'
        )
    options.json.parent.mkdir(parents=True, exist_ok=True)
    record: dict[str, Any] = {
        "cpu": (
            f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()},"
            f" {torch.get_num_threads()} threads"
        ),
        "versions": {
            name: version(name) for name in ("torch", "transformers", "transformer-lens", "nnsight")
        },
        "workloads": {},
    }
    for name in options.only or WORKLOADS:
        # A process for each, so that its peak memory is its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            record["workloads"][name] = process.submit(
                run, name, options.rounds, options.pairs
            ).result()
        print(table(name, record["workloads"][name]), flush=True)
        options.json.write_text(json.dumps(record, indent=1) + "\n")
    sys.exit(0 if all(result["agrees"] for result in record["workloads"].values()) else 1)


if __name__ == "__main__":
    main()
