"""Intensity normalisation of each channel. A model stores the one that it trained with."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pydantic
from jaxtyping import Bool, Float, Shaped

from brats_jax.data.cases import Case, get_normalisation
from brats_jax.data.checks.background import compute_sampling_stride
from brats_jax.data.grids import find_nonzero
from brats_jax.data.parallel import CaseError, map_cases
from brats_jax.data.scans import read_scan
from brats_jax.errors import UserError, make_list_error
from brats_jax.labels import get_foreground_mask

Volume = Shaped[np.ndarray, "depth height width"]
Mask = Bool[np.ndarray, "depth height width"]

MAX_ZSCORE = 100  # Keeps later float16 arithmetic finite.
# Outlier fences as (tail percentile, multiple of the range between both tails), applied in order.
# The first tolerates 5% of extreme voxels; the second is about 13 standard deviations in MRI.
OUTLIER_FENCES = ((5, 20.0), (1, 2.0))
FENCE_SAMPLE_COUNT = 100_000
CT_SAMPLES_PER_CASE = 10_000
CT_PERCENTILES = (0.5, 99.5)


@dataclasses.dataclass(frozen=True)
class ChannelNormalisation:
    """How one channel's intensities are mapped to the network's input.

    Attributes:
      method: "robust_zscore" is "zscore" without the outliers. The others are nnU-Net's, where
        "image_zscore" is its z-score without a mask.
      mean, std, low, high: For "ct" only, in the files' units: statistics of the training
        cases' labelled voxels. Values are clipped to [low, high] and then standardised.
    """

    method: Literal[
        "zscore", "robust_zscore", "image_zscore", "ct", "nonorm", "rescale_to_0_1", "rgb_to_0_1"
    ]
    mean: pydantic.FiniteFloat = 0.0
    std: pydantic.PositiveFloat = 1.0
    low: pydantic.FiniteFloat = 0.0
    high: pydantic.FiniteFloat = 0.0

    @property
    def is_zscore(self) -> bool:
        """Whether statistics come from each scan's foreground, and its background stays 0."""
        return self.method in ("zscore", "robust_zscore")


# One for each sequence. Empty means "zscore" for all, as in models that store no normalisation.
Normalisations = tuple[ChannelNormalisation, ...]


def get_channel_normalisation(normalisations: Normalisations, channel: int) -> ChannelNormalisation:
    """Returns the normalisation of the sequence with index `channel`."""
    return normalisations[channel] if normalisations else ChannelNormalisation("zscore")


def dump_normalisations(normalisations: Normalisations) -> list[dict[str, Any]]:
    """Returns the JSON value of `normalisations`."""
    return pydantic.TypeAdapter(Normalisations).dump_python(
        normalisations, mode="json", exclude_defaults=True
    )


def parse_normalisations(stored: object, sequences: Sequence[str]) -> Normalisations:
    """Returns the validated normalisations in the JSON value `stored`, for these `sequences`."""
    try:
        normalisations = pydantic.TypeAdapter(Normalisations).validate_python(stored)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, ("normalisations", *first["loc"])))
        raise UserError(f"{key} is invalid: {first['msg']}; got {first['input']!r:.60}.") from error
    if len(normalisations) not in (0, len(sequences)):
        raise UserError(
            f"normalisations must have one entry for each of the {len(sequences)} sequences; "
            f"got {len(normalisations)}."
        )
    return normalisations


def fit_normalisations(cases: Sequence[Case], sequences: Sequence[str]) -> Normalisations:
    """Returns the normalisations of `sequences` for a new run whose training set is `cases`.

    A sequence's name selects its method. Files are read only if there is a CT channel.
    """
    methods = {name: get_normalisation(name) for name in sequences}
    ct_channels = _fit_ct_channels(cases, [name for name in sequences if methods[name] == "ct"])
    return tuple(
        ct_channels.get(name)
        or ChannelNormalisation("robust_zscore" if method == "zscore" else method)
        for name, method in methods.items()
    )


def describe_normalisation(normalisation: ChannelNormalisation, tool: str | None) -> str:
    """Returns a phrase that specifies `normalisation`, for a model card.

    `tool` is that of a converted model's pipeline, which determines the z-score's mask.
    """
    mask = {
        None: "the voxels where any sequence is not 0",
        "nnunet": "the voxels where any sequence is not 0 and the holes that they enclose",
        "monai": "each sequence's own non-zero voxels",
    }[tool]
    zscore = f"z-scored over {mask}, and 0 elsewhere"
    return {
        "zscore": zscore,
        "robust_zscore": f"{zscore}; outliers are left out of the statistics and compressed",
        "image_zscore": "z-scored over the box around the voxels where any sequence is not 0",
        "ct": f"clipped to [{normalisation.low:g}, {normalisation.high:g}], minus "
        f"{normalisation.mean:g}, divided by {normalisation.std:g}",
        "nonorm": "unchanged",
        "rescale_to_0_1": "rescaled from its minimum and maximum to [0, 1]",
        "rgb_to_0_1": "divided by 255",
    }[normalisation.method]


def find_inlier_range(
    image: Volume, all_images: Sequence[Volume], normalisation: ChannelNormalisation
) -> tuple[float, float]:
    """Returns the intensities of `image` below and above which a voxel is an outlier.

    The percentiles are of a subsampling grid over the voxels where any of `all_images` is not 0.
    The range is infinite unless `normalisation` is "robust_zscore".
    """
    low, high = -np.inf, np.inf
    if normalisation.method != "robust_zscore":
        return low, high
    grid = (slice(None, None, compute_sampling_stride(image.shape, FENCE_SAMPLE_COUNT)),) * 3
    samples = image[grid][find_nonzero(other[grid] for other in all_images)]
    for percentile, multiple in OUTLIER_FENCES if samples.size else ():
        samples = samples[(samples >= low) & (samples <= high)].astype(np.float32)
        lower, upper = np.percentile(samples, [percentile, 100 - percentile]).tolist()
        if margin := multiple * (upper - lower):  # A nearly constant channel has no scale.
            low, high = lower - margin, upper + margin
    return low, high


def normalise_channel(
    image: Volume,
    foreground: Mask,
    inlier_range: tuple[float, float],
    normalisation: ChannelNormalisation,
) -> Float[np.ndarray, "depth height width"]:
    """Returns `image` after `normalisation`, in float32.

    A z-score has the statistics of the `foreground` voxels within `inlier_range`.
    """
    values = image.astype(np.float32)
    match normalisation.method:
        case "zscore" | "robust_zscore":
            return compute_zscores(values, values[foreground], inlier_range)
        case "image_zscore":
            return (values - values.mean()) / (values.std() or 1)
        case "ct":
            clipped = values.clip(normalisation.low, normalisation.high)
            return (clipped - normalisation.mean) / normalisation.std
        case "rescale_to_0_1":
            return (values - values.min()) / (np.ptp(values) or 1)
        case "rgb_to_0_1":
            _require_range(values, 0, 255, "rgb_to_0_1")
            return values / 255
        case "nonorm":
            limit = float(np.finfo(np.float16).max)
            _require_range(values, -limit, limit, "noNorm")
            return values


def compute_zscores(
    values: Float[np.ndarray, "*voxel"],
    samples: Float[np.ndarray, " sample"],
    inlier_range: tuple[float, float],
) -> Float[np.ndarray, "*voxel"]:
    """Returns `values` standardised by the statistics of the `samples` within `inlier_range`.

    Beyond that range a z-score grows only logarithmically, which keeps the order of intensities.
    """
    low, high = inlier_range
    is_outlier = (values < low) | (values > high)
    outliers = values[is_outlier]
    inliers = samples[(samples >= low) & (samples <= high)] if outliers.size else samples
    mean, std = inliers.mean(), inliers.std() or 1
    zscores = values - mean
    zscores /= std
    clipped = outliers.clip(low, high)
    excess = (outliers - clipped) / std
    zscores[is_outlier] = (clipped - mean) / std + np.sign(excess) * np.log1p(np.abs(excess))
    return zscores


def _require_range(values: Volume, low: float, high: float, channel_name: str) -> None:
    if values.min() < low or values.max() > high:
        raise UserError(
            f"a channel named {channel_name} must be within [{low:g}, {high:g}]; got "
            f"[{values.min():g}, {values.max():g}]. Rescale it, or rename it in dataset.json"
        )


def _fit_ct_channels(
    cases: Sequence[Case], names: Sequence[str]
) -> dict[str, ChannelNormalisation]:
    """Returns the statistics of each channel in `names`, with equal weight for each case."""
    if not names:
        return {}

    def sample_labelled_voxels(case: Case) -> list[np.ndarray]:
        scan = read_scan(case, names, with_ground_truth=True)
        assert scan.ground_truth is not None
        labelled = get_foreground_mask(scan.ground_truth)
        if not labelled.any():
            return []
        # Evenly spaced quantiles, so that the result depends on no seed and no voxel order.
        quantiles = (np.arange(CT_SAMPLES_PER_CASE) + 0.5) / CT_SAMPLES_PER_CASE
        ranks = (quantiles * np.count_nonzero(labelled)).astype(int)
        return [np.sort(scan.images[name][labelled])[ranks] for name in names]

    results = [result for _, result in map_cases(sample_labelled_voxels, cases, "Measuring")]
    if errors := [line for r in results if isinstance(r, CaseError) for line in r.lines]:
        raise make_list_error("The data has problems. Fix or remove these cases:", errors)
    if not (samples := [r for r in results if r and not isinstance(r, CaseError)]):
        raise UserError(
            f"The channel {names[0]} is normalised by the intensities of labelled voxels, and the "
            f"{len(cases)} training cases have none. Add a case with a foreground label."
        )
    normalisations = {}
    for name, values in zip(names, np.stack(samples, axis=1).astype(float), strict=True):
        low, high = np.percentile(values, CT_PERCENTILES).tolist()
        mean, std = float(values.mean()), float(values.std()) or 1.0
        normalisations[name] = ChannelNormalisation("ct", mean, std, low, high)
    return normalisations
