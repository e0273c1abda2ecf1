"""Cross-validates a config, and fits its post-processing. The directory is then an ensemble."""

import sys

from brats_jax import cli


def main(argv: cli.Argv = None) -> None:
    """Runs the command with the flags in `argv`."""
    parser = cli.Parser("crossval", __doc__, overrides=True)
    parser.add_argument("--config", required=True, metavar="CONFIG[:PRESET]", help="as for train")
    parser.add_data_flags(required=False)
    parser.add_argument(
        "--workdir", type=cli.parse_path, required=True, help="gets a run for each fold"
    )
    parser.add_gpus_each_flag()
    args = parser.parse_flags(argv)

    from brats_jax.config.loading import load_settings, split_preset

    name, preset = split_preset(args.config, "paper" if args.data else "demo")
    settings = load_settings(name, args.overrides, preset)

    from brats_jax.crossval.run import cross_validate
    from brats_jax.runs.config_source import create_config_source
    from brats_jax.train.case_selection import get_phantom_data
    from brats_jax.train.launch import DataSources

    sources = DataSources(args.data or get_phantom_data(), None, args.release, args.trust_names)
    cross_validate(
        settings,
        sources,
        args.workdir,
        config_source=create_config_source(name, preset, args.overrides),
        gpus_each=args.gpus_each,
    )


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
