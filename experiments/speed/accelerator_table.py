"""Prints the manual's table from a JSON file of `accelerator.py`."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from brats_jax.reporting.tables import Table

JOBS = {"train": "training", "forward": "forward pass"}


def format_results(results: Mapping[str, Any]) -> str:
    """Returns `results` as Markdown: the candidates' rates, and then the other rows."""
    header = ["Samples/s", "Default", "Other candidates", "Fastest", "PyTorch's best", "Advantage"]
    rates = Table(header, list(_list_rates(results["candidates"])))
    others = Table([results["machine"], "Result"], list(results["rows"].items()))
    return f"{rates.format_markdown().strip()}\n\n{others.format_markdown().strip()}\n"


def format_rate(rate: float) -> str:
    return f"{rate:,.1f}" if rate >= 1 else f"{rate:.3f}"


def _list_rates(networks: Mapping[str, Mapping[str, Any]]) -> Iterator[Sequence[str]]:
    for network, sides in networks.items():
        for job, title in JOBS.items():
            ours, baselines = (
                {name: result[job] for name, result in sides[side].items() if job in result}
                for side in ("jax", "torch")
            )
            if not ours:
                continue
            (default, rate), *others = ours.items()
            row = [f"{network}, {title}", f"{format_rate(rate)} ({default})"]
            row += [
                ", ".join(f"{format_rate(r)} ({name})" for name, r in others),
                max(ours, key=ours.get),
            ]
            if best := max(baselines, key=baselines.get, default=None):
                yield [
                    *row,
                    f"{format_rate(baselines[best])} ({best})",
                    f"{rate / baselines[best]:.2f}x",
                ]
            else:
                yield [*row, "", ""]


if __name__ == "__main__":
    print(format_results(json.loads(Path(sys.argv[1]).read_text())), end="")
