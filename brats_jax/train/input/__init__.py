"""The training input pipeline: loading, patch extraction and augmentation."""
