"""Output heads: how labels become targets, and how logits become tissue probabilities."""

from brats_jax.heads.head import Channels, Head
from brats_jax.heads.sigmoid import SigmoidHead
from brats_jax.heads.softmax import EnhancingHead, FiveClassHead, SoftmaxHead

HEADS = {  # Keyed by the values of `tasks.NAME.target`.
    "tissues": SoftmaxHead,
    "five_classes": FiveClassHead,
    "enhancing": EnhancingHead,
    "regions": SigmoidHead,
}

__all__ = ["HEADS", "Channels", "Head", "SigmoidHead", "SoftmaxHead"]
