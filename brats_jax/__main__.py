"""`brats-jax COMMAND`, which is the same as `python -m brats_jax.COMMAND`."""

import importlib
import sys
from types import ModuleType

from brats_jax import __version__, cli
from brats_jax.errors import make_unknown_name_error

COMMANDS = (
    "train",
    "predict",
    "evaluate",
    "finetune",
    "convert",
    "plan",
    "check",
    "prepare",
    "crossval",
    "study",
    "compare",
    "export",
    "container",
)


def _import_command(name: str) -> ModuleType:
    if name not in COMMANDS:
        raise make_unknown_name_error("command", name, COMMANDS)
    module = importlib.import_module(f"brats_jax.{name}")
    is_package = hasattr(module, "__path__")
    return importlib.import_module(f"{module.__name__}.__main__") if is_package else module


def dispatch_command(argv: cli.Argv) -> None:
    """Runs the command `argv[0]` with the remaining arguments, or prints help or the version."""
    name, *arguments = argv or ["--help"]
    if name == "--version":
        print(__version__)
    elif name in ("-h", "--help"):
        print("usage: brats-jax COMMAND [--help]\n")
        for command in COMMANDS:
            print(f"  {command:<11}{_import_command(command).__doc__}")
    else:
        _import_command(name).main(arguments)


def main() -> int:
    """The console script. Returns the exit status."""
    return cli.run_command(dispatch_command, sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
