"""Brain-tumour segmentation in JAX. The notebook API is in `brats_jax.api`."""

__version__ = "0.3.0"
