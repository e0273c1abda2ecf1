"""Loads and calls a user's metrics. docs/scores.md describes their parameters."""

import contextlib
import dataclasses
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from brats_jax.config.plugins import find_plugin, wrap_plugin_errors
from brats_jax.errors import UserError
from brats_jax.runs.code import hash_plugin_code
from brats_jax.scoring.metrics import (
    BUILT_IN_METRICS,
    LEADERBOARD_PREFIX,
    CustomMetricRecord,
    get_column_name,
)

MetricSource = str | Callable[..., Any]  # A built-in column, `file.py:function`, or a function.
MetricInputs = Mapping[str, Callable[[], Any]]  # By the names of `INPUT_NAMES`; computed on demand.
INPUT_NAMES = ("predicted", "truth", "spacing", "region", "probability", "valid")
_RESERVED_COLUMNS = (
    *BUILT_IN_METRICS,
    *("case", "region", "rules", "caveats", "source", "patient", "replicate"),
    *("lesions", "histogram", "method", "seeds", "parameters"),
)
_TRUTH_PARAMETER = re.compile(r"truth|true|target|ref|(^|_)gt($|_)")


class MetricError(UserError):
    """A user's metric failed. It ends the evaluation, as dropping the case would bias the means."""


@dataclasses.dataclass(frozen=True)
class CustomMetric:
    """A user's `function`, the `name` of its column, and the input that each parameter takes."""

    name: str
    function: Callable[..., Any]
    parameters: Mapping[str, str]
    record: CustomMetricRecord = dataclasses.field(default_factory=CustomMetricRecord)

    def compute_score(self, inputs: MetricInputs, subject: str) -> float:
        """Returns the score of `inputs`, or NaN if it is not finite. Errors name `subject`."""
        call = inspect.signature(self.function).bind_partial()
        call.arguments.update({name: inputs[key]() for name, key in self.parameters.items()})
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        try:
            with wrap_plugin_errors(Path(code.co_filename if code else self.name)):
                with np.errstate(divide="ignore", invalid="ignore"):
                    result = self.function(*call.args, **call.kwargs)
                value = np.asarray(result)
                if value.size != 1 or value.dtype.kind not in "biuf":
                    actual = f"the shape {value.shape}" if value.size != 1 else repr(result)
                    raise UserError(f"it must return one number, or NaN; got {actual}.")
        except UserError as error:
            raise MetricError(f"The metric {self.name} failed on {subject}. {error}") from error
        score = float(value.item())
        return score if math.isfinite(score) else math.nan


def load_metrics(
    sources: Sequence[MetricSource], *, has_probabilities: bool = True
) -> list[CustomMetric]:
    """Returns the metrics among `sources` that are not built in.

    Raises:
      UserError: If a name is unknown or taken, or a function has an unknown parameter, or takes
        `probability` without `has_probabilities`.
    """
    metrics: dict[str, CustomMetric] = {}
    defined_names = {get_column_name(s) for s in sources if isinstance(s, str) and ":" in s}
    for source in sources:
        if source in BUILT_IN_METRICS or (isinstance(source, str) and source in defined_names):
            continue
        metric = _load_metric(source)
        if metrics.setdefault(metric.name, metric).function is not metric.function:
            raise UserError(f"Two metrics are named {metric.name}. Rename one function.")
        if "probability" in metric.parameters.values() and not has_probabilities:
            raise UserError(
                f"The metric {metric.name} takes probabilities, and --predictions has only "
                "labels. Evaluate with --run."
            )
    return list(metrics.values())


def _load_metric(source: MetricSource) -> CustomMetric:
    if isinstance(source, str):
        function = find_plugin("metric", source, dict.fromkeys(BUILT_IN_METRICS))
        name = get_column_name(source)
        checksum = hash_plugin_code([source], include_modules=True).get(source)
    else:
        function, name, checksum = source, getattr(source, "__name__", repr(source)).lower(), None
    if not name.isidentifier() or name in _RESERVED_COLUMNS or name.startswith(LEADERBOARD_PREFIX):
        raise UserError(
            f"A metric's name is its column in cases.csv, which cannot be {name!r}. Define the "
            "function under another name."
        )
    metric = CustomMetric(name, function, _match_parameters(name, function))
    is_lower_better = getattr(function, "lower_is_better", None)
    if not isinstance(is_lower_better, bool | None):
        raise UserError(f"{name}.lower_is_better must be True or False; got {is_lower_better!r}.")
    if is_lower_better is None:
        is_lower_better = _infer_direction(metric)
    return dataclasses.replace(metric, record=CustomMetricRecord(is_lower_better, checksum))


def _match_parameters(name: str, function: Callable[..., Any]) -> dict[str, str]:
    """Returns the input of each parameter: by its name, or for the first two by their position."""
    parameters = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    masks = ["predicted", "truth"]
    if parameters and _TRUTH_PARAMETER.search(parameters[0].name.lower()):
        masks.reverse()  # The order of scikit-learn.
    matches = {}
    for index, parameter in enumerate(parameters):
        if parameter.name in INPUT_NAMES:
            matches[parameter.name] = parameter.name
        elif parameter.default is not parameter.empty:
            continue
        elif parameter.name.startswith("prob"):
            matches[parameter.name] = "probability"
        elif index < len(masks):
            matches[parameter.name] = masks[index]
        else:
            raise UserError(
                f"The metric {name} has the parameter {parameter.name!r}. Give it a default, or "
                f"name it one of: {', '.join(INPUT_NAMES)}."
            )
    if not {"predicted", "probability"} & {*matches.values()}:
        raise UserError(
            f"The metric {name} must take (predicted, truth); got {inspect.signature(function)}."
        )
    return matches


def _infer_direction(metric: CustomMetric) -> bool | None:
    """Returns whether a perfect prediction scores below flawed ones, or None if that varies."""
    truth, small_lesion, false_lesion = np.zeros((3, 32, 32, 32), bool)
    truth[4:16, 4:16, 4:16] = small_lesion[24:29, 24:29, 24:29] = True
    truth |= small_lesion
    false_lesion[24:29, 4:9, 4:9] = True
    shifted = np.roll(truth, 3, axis=0)
    too_small, too_large = truth & shifted & ~small_lesion, truth | shifted | false_lesion

    def score_mask(predicted: np.ndarray) -> float:
        values: MetricInputs = {
            "predicted": predicted.copy,
            "truth": truth.copy,
            "spacing": lambda: (1.0, 1.0, 1.0),
            "region": lambda: "WT",
            "probability": lambda: predicted.astype(np.float32).clip(0.01, 0.99),
            "valid": lambda: np.ones_like(truth),
        }
        return metric.compute_score(values, "generated masks")

    with contextlib.suppress(MetricError):  # A real fault is reported on the first case.
        perfect, *flawed = map(score_mask, (truth, too_small, too_large))
        signs = set(np.sign(np.subtract(flawed, perfect)).tolist()) - {0}
        if signs in ({1}, {-1}):
            return signs == {1}
    return None
