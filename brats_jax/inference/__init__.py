"""From a case to its segmentation: tiling, ensembling and post-processing."""
