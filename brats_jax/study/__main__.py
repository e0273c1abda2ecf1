"""Trains and scores a grid of configs, seeds and folds, and compares the results."""

import argparse
import contextlib
import dataclasses
import functools
import sys
from pathlib import Path

from brats_jax import cli


def main(argv: cli.Argv = None) -> None:
    """Runs `brats-jax study` with the arguments `argv`."""
    parser = cli.Parser("study", __doc__, overrides=True)
    parser.add_argument(
        "--config", required=True, metavar="STUDY[:PRESET]", help="a file or a shipped name"
    )
    parser.add_data_flags(required=False)
    parser.add_argument("--val_data", help="the cases to score (default: each run's held-out fold)")
    parser.add_argument(
        "--workdir", type=Path, required=True, help="gets a directory for each trial"
    )
    parser.add_argument(
        "--list", action="store_true", help="list the trials, and estimate their cost"
    )
    parser.add_argument("--untimed", action="store_true", help="with --list, time no steps")
    parser.add_argument(
        "--cell", type=int, metavar="INDEX", help="run only this trial, as in a job array"
    )
    parser.add_argument(
        "--seeds", type=_parse_integers, metavar="N,N,...", help="in place of the study's own"
    )
    parser.add_gpus_each_flag()
    scaling = parser.add_argument_group("scaling studies")
    scaling.add_argument(
        "--base", default="recommended", metavar="CONFIG[:PRESET]", help="default: recommended"
    )
    scaling.add_argument(
        "--values",
        type=_parse_integers,
        default=(),
        metavar="N,N,...",
        help="the numbers of cases or devices, the widths or the batch sizes",
    )
    scaling.add_argument(
        "--target_dice", type=float, help="for scaling_batch (default: one that most runs reach)"
    )
    args = parser.parse_flags(argv)
    if args.untimed and not args.list:
        parser.error("--untimed needs --list")
    if args.values and (len(args.values) < 2 or 0 in args.values):
        parser.error(f"--values must be two or more positive integers; got {args.values}")
    if args.target_dice is not None and not 0 < args.target_dice < 1:
        parser.error(f"--target_dice must be between 0 and 1; got {args.target_dice:g}")

    import jax

    from brats_jax.config.studies import ScalingOptions, load_study
    from brats_jax.study import estimates, run
    from brats_jax.study.grid import count_training_cases, plan_trials
    from brats_jax.train.case_selection import get_phantom_data
    from brats_jax.train.launch import DataSources

    jax.config.update("jax_platforms", "cpu")  # The child processes need the accelerators.

    @functools.cache
    def get_sources() -> DataSources:
        data = args.data or get_phantom_data()
        return DataSources(data, args.val_data, args.release, args.trust_names)

    # Scripts parse the output of --list, so all other messages then go to standard error.
    with contextlib.redirect_stdout(sys.stderr if args.list else sys.stdout):
        options = ScalingOptions(
            args.base,
            sorted(args.values),
            args.overrides,
            lambda fold_count: count_training_cases(get_sources(), fold_count),
        )
        study, preset = load_study(args.config, "paper" if args.data else "demo", options)
        study = dataclasses.replace(study, seeds=args.seeds or study.seeds)
        trials = plan_trials(study, preset, args.overrides, get_sources(), args.workdir)
    if args.list:
        estimates.print_trials(trials, args.gpus_each, timed=not args.untimed)
    else:
        run.run_study(
            study, trials, index=args.cell, gpus_each=args.gpus_each, target_dice=args.target_dice
        )


def _parse_integers(text: str) -> list[int]:
    """Returns the distinct integers in `text`, which commas separate."""
    items = text.replace(",", " ").strip("()[] ").split()
    if not (items and all(item.isdecimal() for item in items)):
        raise argparse.ArgumentTypeError(f"must be integers with commas, as in 1,2,4; got {text!r}")
    return list(dict.fromkeys(map(int, items)))


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
