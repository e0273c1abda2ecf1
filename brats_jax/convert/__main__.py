"""Converts an nnU-Net v2 model directory or MONAI's BraTS bundle to an export."""

import sys

from brats_jax import cli
from brats_jax.runtime import startup


def main(argv: cli.Argv = None) -> None:
    """Runs the command with the flags in `argv`."""
    parser = cli.Parser("convert", __doc__)
    parser.add_argument(
        "--model",
        type=cli.parse_path,
        required=True,
        metavar="DIR",
        help="a directory with nnU-Net's plans.json and fold_*, or a bundle's configs and models",
    )
    parser.add_argument(
        "--output", type=cli.parse_path, required=True, metavar="FILE.zip", help="the file to write"
    )
    parser.add_argument(
        "--fold", action="append", default=[], help="an nnU-Net fold (default: every numbered one)"
    )
    parser.add_argument(
        "--checkpoint",
        metavar="NAME",
        help="the weights' file name (default: checkpoint_final.pth, or a bundle's model.pt)",
    )
    parser.add_argument(
        "--trust_trainer",
        action="store_true",
        help="accept a custom nnU-Net trainer that changes neither the network nor prediction",
    )
    args = parser.parse_flags(argv)
    startup.configure_jax()

    from brats_jax.convert.run import convert_model

    convert_model(
        args.model,
        args.output,
        folds=args.fold,
        checkpoint_name=args.checkpoint,
        trust_trainer=args.trust_trainer,
    )


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
