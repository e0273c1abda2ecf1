"""Times the commands against PyTorch implementations of the same networks, and prints the table.

    pip install -e ".[peers]"
    python experiments/speed/benchmark.py --data=DIRECTORY

The data needs a few labelled cases in a layout from 2017 to 2023.
"""

import argparse
import math
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from measure import (
    ALL_TASKS,
    SCRIPT_DIRECTORY,
    BaselineTiming,
    describe_machine,
    launch_process,
    run_json_script,
    time_best_baseline,
    time_prediction,
    time_training,
    write_case_table,
)

from brats_jax.config import load_settings
from brats_jax.config.loading import get_shipped_directory
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.reporting.tables import Table

BASELINE_SCRIPT = SCRIPT_DIRECTORY / "torch_baseline.py"
SETTINGS = ("channels_first", "channels_last", "channels_last+compile")
NETWORKS = {"omnet": ALL_TASKS, "fen_msffn": {}}
OTHER_SIZES = [  # The network, its width, each task's batch, and the patch.
    ("omnet", 16, 4, (16, 32, 32)),
    ("omnet", 48, 2, (32, 32, 32)),
    ("fen_msffn", 24, 8, (1, 128, 128)),
]
Row = Sequence[str]


class Benchmark:
    def __init__(self, data: str, scratch: Path, settings: Sequence[str], on_cpu: bool) -> None:
        self.data, self.scratch, self.settings, self.on_cpu = data, scratch, settings, on_cpu
        self.steps = 1 if on_cpu else 50  # In each timed stretch.

    def make_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def time_jax(
        self, config: str, overrides: Mapping[str, Any], workdir: Path, lines: int = 3
    ) -> Any:
        overrides = {**overrides, "train.log_every": self.steps}
        return time_training(config, overrides, self.data, workdir, lines=lines)

    def time_torch(
        self, job: str, network: str, config: Any, batches: Sequence[int]
    ) -> BaselineTiming:
        """Returns PyTorch's best speed, with its memory, setting and batch."""
        return time_best_baseline(job, network, config, batches, self.settings, self.steps)

    def compare_training(
        self, network: str, overrides: Mapping[str, Any], title: str, run: Path
    ) -> Iterator[Row]:
        config = load_settings(network, overrides)
        batch = sum(task.batch for task in config.tasks.values())
        timing = self.time_jax(network, overrides, run)
        speed, memory, setting, _ = self.time_torch("train", network, config, [batch])
        yield format_comparison(f"{title}, samples/s", timing.samples_per_second, speed, setting)
        yield format_comparison(
            f"{title}, peak GB", timing.peak_memory_gb, memory, setting, lower_is_better=True
        )

    def compare_prediction(self, network: str, run: Path) -> Iterator[Row]:
        from brats_jax.runs.checkpoints import load_best

        config, weights, table = load_settings(network), run / "weights.npz", run / "cases.csv"
        arrays = load_best(run).arrays
        np.savez(weights, **{k: v for k, v in arrays.items() if not k.startswith("optimizer")})
        # One case, and so one shape for either side to compile.
        write_case_table(find_cases(self.data)[:1], 2 if self.on_cpu else 5, table)
        command = "-m", "brats_jax.predict", f"--run={run}", f"--data={table}", "--postprocess=none"
        outputs = self.make_directory(), self.make_directory()
        timing = time_prediction(command, outputs[0])
        _, _, setting, batch = self.time_torch(
            "forward", network, config, [4] if self.on_cpu else [32, 128]
        )
        flags = (
            f"--width={config.model.options['width']}",
            f"--batch={batch}",
            f"--weights={weights}",
        )
        baseline = time_prediction(
            [BASELINE_SCRIPT, "predict", network, setting, *flags, f"--data={table}"], outputs[1]
        )
        titles = "each case after the first, s", "peak GB on the host"
        for title, a, b in zip(titles, timing[1:], baseline[1:], strict=False):
            yield format_comparison(
                f"{network} prediction, {title}", a, b, setting, lower_is_better=True
            )
        a, b = (nib.load(folder / "BraTS2021_00000.nii.gz").get_fdata() for folder in outputs)
        differing = f"{(a != b).sum()} of {(a + b > 0).sum()}"
        yield f"{network} prediction, labelled voxels that differ", differing, "", "", ""

    def papers(self) -> Iterator[Row]:
        for network, overrides in NETWORKS.items():
            run = self.make_directory()
            yield from self.compare_training(network, overrides, f"{network} training", run)
            start = self.time_jax(network, overrides, self.make_directory(), lines=2).start_seconds
            yield f"{network}, command to first step, s", f"{start:.1f}", "", "", ""
            yield from self.compare_prediction(network, run)
        start = time.perf_counter()
        with launch_process(["-m", "brats_jax.train", "--help"]):
            pass
        yield "train --help, s", f"{time.perf_counter() - start:.2f}", "", "", ""

    def sizes(self) -> Iterator[Row]:
        for network, width, batch, patch in OTHER_SIZES:
            overrides = NETWORKS[network] | {"model.width": width, "data.patch": patch}
            overrides |= {f"tasks.{task}.batch": batch for task in load_settings(network).tasks}
            title = f"{network} training, width {width}, batch {batch} a task, patch {patch}"
            yield next(self.compare_training(network, overrides, title, self.make_directory()))

    def configs(self) -> Iterator[Row]:
        for name in sorted(path.stem for path in get_shipped_directory().glob("*.py")):
            tasks = load_settings(name).tasks
            overrides = {f"tasks.{t}.batch": math.gcd(spec.batch, 4) for t, spec in tasks.items()}
            overrides |= ALL_TASKS if name.startswith("omnet") else {}
            speed = self.time_jax(
                name, overrides, self.make_directory(), lines=3
            ).samples_per_second
            yield f"{name} training, batch 4 a task, samples/s", f"{speed:.2f}", "", "", ""

    def losses(self) -> Iterator[Row]:
        """Yields each loss's forward and backward time, as a fraction of the whole step."""
        for network in NETWORKS:
            flags = [f"--config.tasks.{task}.batch=4" for task in load_settings(network).tasks]
            flags += [f"--config={network}", f"--data={self.data}", "--output"]
            for loss, fraction in run_json_script(
                [SCRIPT_DIRECTORY / "loss_cost.py", *flags]
            ).items():
                yield f"{network}, {loss}, fraction of a step", f"{fraction:.1%}", "", "", ""


def format_comparison(
    title: str, value: float, baseline_value: float, setting: str, *, lower_is_better: bool = False
) -> Row:
    ratio = baseline_value / value if lower_is_better else value / baseline_value
    return title, f"{value:.2f}", f"{baseline_value:.2f}", f"{ratio:.2f}x", setting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument(
        "--table",
        choices=["papers", "sizes", "configs", "losses"],
        default="papers",
        help="the papers' sizes; other widths, batches and patches; every config; or every loss",
    )
    parser.add_argument("--setting", action="append", choices=SETTINGS, help="default: try all")
    args = parser.parse_args()
    print(description := describe_machine(), "\n")
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(
            args.data, Path(scratch), args.setting or SETTINGS, description.startswith("cpu")
        )
        rows = []
        for row in getattr(benchmark, args.table)():
            print(*row, sep="  ", file=sys.stderr)
            rows.append(row)
    print(
        Table(["Work", "Ours", "PyTorch", "Advantage", "Its best setting"], rows).format_markdown()
    )


if __name__ == "__main__":
    # This process only reads checkpoints, and must leave the accelerator to those that it times.
    import jax

    jax.config.update("jax_platforms", "cpu")
    main()
