"""One term of a task's loss, as a config describes it."""

import dataclasses
from typing import Annotated

from pydantic import Field, StrictBool

from brats_jax.config.schema import FiniteFloat, PluginEntry, with_error_message

FloatOrTuple = Annotated[
    FiniteFloat | Annotated[tuple[FiniteFloat, ...], Field(min_length=1)],
    with_error_message("a number, or a tuple of numbers"),
]
NameOrTuple = Annotated[str | tuple[str, ...], with_error_message("a name, or a tuple of names")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TermSettings(PluginEntry):
    """A loss function with its options.

    Attributes:
      on: Its channels: "classes", "foreground" (the classes without the background), "regions",
        or names of regions and tissues.
      weight: A tuple is spaced evenly over the schedule, and interpolated linearly.
      learn_weight: Also weight the term by its learnt uncertainty.
    """

    on: NameOrTuple = "classes"
    weight: FloatOrTuple = 1.0
    learn_weight: StrictBool = False
