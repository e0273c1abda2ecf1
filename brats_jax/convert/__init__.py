"""The `convert` command: models from nnU-Net and MONAI as exports."""
