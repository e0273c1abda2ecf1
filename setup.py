"""Lists the packages, and explains the Python version. The metadata is in pyproject.toml."""

import sys

from setuptools import find_packages, setup

if sys.version_info >= (3, 15):
    sys.exit(
        f"brats-jax needs Python 3.14, not {sys.version.split()[0]}: its data loader, grain, has "
        "no build for Python 3.15. Run `make install`, which sets up .venv with Python 3.14."
    )

# The configs and studies ship inside the package, so that their names work anywhere.
setup(
    packages=[*find_packages(include=["brats_jax*"]), "brats_jax.configs", "brats_jax.experiments"],
    package_dir={"brats_jax.configs": "configs", "brats_jax.experiments": "experiments"},
)
