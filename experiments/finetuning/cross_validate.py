"""Cross-validates `finetune` with its defaults: every case is scored by a run that never saw it.

    python experiments/finetuning/cross_validate.py RUN DATA WORKDIR 00076,00081 00110,00115 ...

Each further argument is one fold: parts of the names of the case directories that it holds out.
"""

import argparse
import subprocess
import sys
from pathlib import Path


def run_command(name: str, *flags: str) -> None:
    """Runs `brats-jax name flags`, and raises if it fails."""
    subprocess.run([sys.executable, "-m", f"brats_jax.{name}", *flags], check=True)


def link_cases(cases: list[Path], directory: Path) -> Path:
    """Returns `directory`, with a symbolic link to each of `cases`."""
    directory.mkdir(parents=True, exist_ok=True)
    for case in cases:
        if not (directory / case.name).exists():
            (directory / case.name).symlink_to(case.resolve())
    return directory


def main() -> None:
    """Fine-tunes and predicts each fold, then compares the predictions with the parent's."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "data", "workdir"):
        parser.add_argument(name, type=Path)
    parser.add_argument("folds", nargs="+")
    args, overrides = parser.parse_known_args()
    cases = sorted(path for path in args.data.iterdir() if path.is_dir())
    predictions, before, after = (args.workdir / n for n in ("predictions", "before", "after"))
    for index, fold in enumerate(args.folds):
        directory = args.workdir / f"fold{index}"
        held_out = [case for case in cases if any(part in case.name for part in fold.split(","))]
        training = link_cases([case for case in cases if case not in held_out], directory / "train")
        test, run = link_cases(held_out, directory / "test"), directory / "run"
        flags = f"--run={args.run}", f"--data={training}", f"--workdir={run}"
        run_command("finetune", *flags, "--config.data.fold=all", *overrides)
        run_command("predict", f"--run={run}", f"--data={test}", f"--output={predictions}")
    data = f"--data={args.data}"
    run_command("evaluate", f"--run={args.run}", data, f"--output={before}")
    run_command("evaluate", f"--predictions={predictions}", data, f"--output={after}")
    run_command("compare", str(before), str(after), f"--output={args.workdir / 'comparison'}")


if __name__ == "__main__":
    main()
