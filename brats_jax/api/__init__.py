"""The Python API. docs/api.md is generated from its docstrings.

Importing it prints nothing, starts no backend and changes no global setting.
"""

from brats_jax.api.batches import load_dataset, make_augmentation, make_batches
from brats_jax.api.commands import convert, evaluate, finetune, plan, train
from brats_jax.api.configs import load_config
from brats_jax.api.models import (
    SegmentationModel,
    TrainedModel,
    build_model,
    load,
    model,
    save_model,
)
from brats_jax.api.segmentation import Segmentation, score, segment, segment_arrays
from brats_jax.api.steps import TrainState, create_train_state, make_train_step
from brats_jax.errors import StopRequestedError, UserError
from brats_jax.evaluate.summaries import EvaluationResult
from brats_jax.heads import SigmoidHead, SoftmaxHead
from brats_jax.inference.sliding_window import predict_sliding_window
from brats_jax.labels import IGNORE_INDEX
from brats_jax.losses.check import check_loss
from brats_jax.losses.learnable import Learnt
from brats_jax.losses.named import LOSSES, make_loss
from brats_jax.losses.voxels import Voxels
from brats_jax.models.contract import Model
from brats_jax.models.mode import Mode
from brats_jax.train.dataset import Dataset
from brats_jax.train.result import TrainResult

__all__ = [
    "IGNORE_INDEX",
    "LOSSES",
    "Dataset",
    "EvaluationResult",
    "Learnt",
    "Mode",
    "Model",
    "Segmentation",
    "SegmentationModel",
    "SigmoidHead",
    "SoftmaxHead",
    "StopRequestedError",
    "TrainResult",
    "TrainState",
    "TrainedModel",
    "UserError",
    "Voxels",
    "build_model",
    "check_loss",
    "convert",
    "create_train_state",
    "evaluate",
    "finetune",
    "load",
    "load_config",
    "load_dataset",
    "make_augmentation",
    "make_batches",
    "make_loss",
    "make_train_step",
    "model",
    "plan",
    "predict_sliding_window",
    "save_model",
    "score",
    "segment",
    "segment_arrays",
    "train",
]
