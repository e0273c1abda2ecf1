"""Makes the package's deprecated calls errors in the subprocesses that tests start."""

import warnings

for category in (DeprecationWarning, FutureWarning):
    warnings.filterwarnings("error", category=category, module="brats_jax|__main__")
# Extension modules issue this one in the name of whichever frame loads them.
warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
