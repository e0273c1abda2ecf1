"""What the commands share: their common flags, and their exit statuses.

A command imports its implementation only after parsing, so help and usage errors are fast.
"""

import argparse
import ast
import functools
import io
import math
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from brats_jax.errors import StopRequestedError, UserError, make_unknown_name_error
from brats_jax.reporting import MAX_IMAGE_COUNT, MIN_IMAGE_COUNT
from brats_jax.runtime import distributed, launchers, logs, startup
from brats_jax.runtime.storage import get_url_scheme, refuse_url

if TYPE_CHECKING:
    from brats_jax.data.cases import Case
    from brats_jax.inference.ensemble import Ensemble

Argv = Sequence[str] | None
# The values of `predict.postprocess`. Importing them with pydantic would slow every --help.
POSTPROCESS_CHOICES = "auto", "none", "unsure", "components", "oedema", "both"
RUN_HELP = (
    "a run directory or an exported file: local, gs:// or hf://OWNER/REPO/FILE.zip; "
    "repeat it for an ensemble"
)


class Parser(argparse.ArgumentParser):
    """Raises usage errors as `UserError`. With `overrides`, it accepts `--config.KEY=VALUE`."""

    def __init__(self, command: str, description: str | None, *, overrides: bool = False) -> None:
        super().__init__(f"brats-jax {command}", description=description, allow_abbrev=False)
        self.takes_overrides = overrides
        self.bucket_flags = {"run"}  # Any other argument refuses every URL.
        if overrides:
            self.epilog = "--config.KEY=VALUE changes any key, as in --config.train.steps=500."

    def parse_flags(self, argv: Argv) -> argparse.Namespace:
        """Returns the flags in `argv`. `overrides` has the values by dotted config key."""
        args, remaining = self.parse_known_args(argv)
        self._refuse_urls(args)
        args.overrides = {}
        while remaining:
            flag, equals, value = remaining.pop(0).partition("=")
            if not (self.takes_overrides and flag.startswith("--config.")):
                raise make_unknown_name_error("argument", flag, self._option_string_actions)
            if not equals:
                has_value = remaining and not remaining[0].startswith("--")
                value = remaining.pop(0) if has_value else "True"
            key = flag.removeprefix("--config.")
            args.overrides.pop(key, None)  # A repeated key applies at its last position.
            args.overrides[key] = _parse_override(value)
        if getattr(args, "val_data", None) and not args.data:
            raise UserError(f"--val_data={args.val_data} needs --data, for the training cases.")
        return args

    def _refuse_urls(self, args: argparse.Namespace) -> None:
        for name, values in vars(args).items():
            flag = f"--{name}" if f"--{name}" in self._option_string_actions else "An argument"
            schemes = ("gs", "hf") if name == "run" else ("gs",)
            for value in values if isinstance(values, list) else [values]:
                if not (name in self.bucket_flags and get_url_scheme(value) in schemes):
                    refuse_url(value, flag)

    def error(self, message: str) -> NoReturn:
        """Raises argparse's `message` as a `UserError`."""
        raise UserError(f"{message}. See {self.prog} --help.")

    def add_data_flags(self, *, required: bool) -> None:
        """Adds --data, --release and --trust_names. `$BRATS_DATA` satisfies `required`."""
        default = os.getenv("BRATS_DATA") or None
        self.add_argument(
            "--data",
            default=default,
            required=required and not default,
            help="a download, one case's directory, or a CSV of files (default: $BRATS_DATA)",
        )
        self.add_argument("--release", help="the label mapping, if the file names are ambiguous")
        self.add_argument(
            "--trust_names", action="store_true", help="accept sequences that look swapped"
        )

    def add_member_flags(self) -> None:
        """Adds the flags that define an ensemble's members, which an export stores too."""
        self.takes_overrides = True
        self.epilog = "--config.predict.tile=D,H,W, and likewise keep, overlap and flips."
        self.add_argument("--weight", type=float, action="append", help="one for each --run")
        self.add_argument(
            "--model",
            action="append",
            default=[],
            metavar="FILE.py:CLASS",
            help="the code of a run's custom model or head",
        )

    def add_ensemble_flags(self) -> None:
        """Adds the flags that control prediction with --run."""
        self.add_member_flags()
        self.add_argument("--flips", action="store_true", help="average over flipped copies")
        self.add_argument(
            "--postprocess",
            choices=POSTPROCESS_CHOICES,
            default="auto",
            help="default: remove small low-confidence components, in the runs' tumour types",
        )
        self.add_argument(
            "--without_t1ce", action="store_true", help="predict WT for a case without a T1ce"
        )

    def add_image_flags(self) -> None:
        """Adds --pictures and --show, which select the cases that a report has images of."""
        self.add_argument(
            "--pictures",
            type=non_negative_int,
            nargs="?",
            const=MIN_IMAGE_COUNT,
            metavar="N",
            help=f"how many cases get images (default: {MIN_IMAGE_COUNT} to {MAX_IMAGE_COUNT}, "
            "or none inside a run directory)",
        )
        self.add_argument(
            "--show", action="append", default=[], metavar="CASE", help="add this case's images"
        )

    def add_gpus_each_flag(self) -> None:
        """Adds --gpus_each, for commands that train several runs."""
        self.add_argument(
            "--gpus_each", type=int, metavar="N", help="per run (default: divide them evenly)"
        )

    def add_preparation_flags(self) -> None:
        """Adds the flags for raw scans: --series, --accept and --key."""
        group = self.add_argument_group("raw scans")
        group.add_argument(
            "--series",
            action="append",
            default=[],
            metavar="[CASE:]t1ce=NUMBER",
            help="which DICOM series is a sequence",
        )
        group.add_argument(
            "--accept", action="append", default=[], metavar="CASE", help="even if a QC check fails"
        )
        group.add_argument(
            "--key",
            type=parse_path,
            metavar="FILE.csv",
            help="list each case's source paths, which may hold patient names",
        )

    def add_distributed_flags(self) -> None:
        """Adds the flags for multi-process jobs."""
        group = self.add_argument_group("several processes (SLURM and Open MPI need no flags)")
        group.add_argument("--distributed", action="store_true", help="let JAX detect a TPU pod")
        group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
        group.add_argument("--num_processes", type=int, metavar="N", help="with --coordinator")
        group.add_argument("--process_id", type=int, metavar="I", help="from 0 to N-1")


def _parse_override(text: str) -> Any:
    """Returns the Python or JSON literal in `text`, or else `text` itself."""
    json_constants = {"true": True, "false": False, "null": None}
    try:
        return json_constants[text] if text in json_constants else ast.literal_eval(text)
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return text


def parse_path(text: str) -> Path:
    """Returns `text` as a path with `~` expanded, which a shell leaves in `--flag=~/file`."""
    return Path(text).expanduser()


def non_negative_int(text: str) -> int:
    """Returns `text` as an integer. argparse quotes this function's name in its error message."""
    if (number := int(text)) < 0:
        raise ValueError(text)
    return number


def make_case_finder(args: argparse.Namespace) -> Callable[[str], list[Case]]:
    """Returns `find_cases` with `args.release` and `args.trust_names` bound."""
    from brats_jax.data.layouts.discovery import find_cases

    return functools.partial(find_cases, release=args.release, trust_names=args.trust_names)


def start_devices(args: argparse.Namespace, *, batch: int = 0, partition_count: int = 1) -> None:
    """Configures JAX and connects the processes.

    The CPU device count will be `partition_count` times a divisor of `batch`.
    """
    launch = launchers.detect_launch(
        args.distributed, args.coordinator, args.num_processes, args.process_id
    )
    process_count = (launch and launch.process_count) or 1
    processes_per_replica = math.gcd(partition_count, process_count)
    startup.configure_jax(
        batch_size=batch // math.gcd(batch, process_count // processes_per_replica),
        partition_count=partition_count // processes_per_replica,
    )
    distributed.connect_processes(launch)


def require_consistent_processes(ensemble: Ensemble, case_ids: Sequence[str], output: Path) -> None:
    """Raises unless all processes have the same `ensemble` and `case_ids`, and share `output`."""
    members = [(run.weight, run.settings, run.record) for run in ensemble.members]
    distributed.require_same("runs", members, "Give each the same --run, on a shared file system.")
    distributed.require_same("cases", list(case_ids), "Give each the same --data.")
    distributed.require_shared(output, "Choose a directory that all of them mount.")


def load_ensemble(args: argparse.Namespace) -> Ensemble:
    """Returns the ensemble that --run and the other prediction flags in `args` describe."""
    from brats_jax.inference.ensemble import Ensemble

    return Ensemble(
        args.run,
        weights=args.weight,
        flips=args.flips,
        postprocessing=args.postprocess,
        models=args.model,
        overrides=args.overrides,
        without_t1ce=args.without_t1ce,
    )


def run_command(main: Callable[[Argv], Any], argv: Argv = None) -> int:
    """Calls `main(argv)`, and returns the exit status: 2 for a `UserError`, 75 if stopped."""
    startup.restart_with_huge_pages()
    startup.collect_garbage_rarely()
    logs.configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For file names that are not UTF-8.
    try:
        main(argv)
        distributed.wait_at_barrier()  # A process that exits would abort those that still write.
    except StopRequestedError as stop:
        distributed.wait_at_barrier()
        print(f"{stop} Run the same command to continue.")
        return distributed.exit_process(StopRequestedError.STATUS)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return distributed.exit_process(2)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return distributed.exit_process(130)
    except Exception:
        traceback.print_exc()
        return distributed.exit_process(1)
    return 0
