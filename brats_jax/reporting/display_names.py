"""Display names: text with maths between dollar signs, for both LaTeX and matplotlib."""

import re
from collections.abc import Mapping

from brats_jax.errors import UserError
from brats_jax.reporting.tables import escape_latex

DisplayNames = Mapping[str, str]  # By the plain name that each replaces.
_DOLLAR = r"(?<!\\)\$"
_METRIC_TITLES = {
    "dice": "Dice",
    "sensitivity": "Sensitivity",
    "ppv": "PPV",
    "specificity": "Specificity",
    "hd95": "HD95 (mm)",
    "hd95_area": "HD95 by area (mm)",
    "nsd": "NSD",
    "lesion_dice": "Lesion Dice",
    "lesion_hd95": "Lesion HD95 (mm)",
    "lesion_nsd": "Lesion NSD",
    "lesion_tp": "Found lesions",
    "lesion_fp": "False lesions",
    "lesion_fn": "Missed lesions",
    "ece": "ECE",
    "ace": "ACE",
    "brier": "Brier score",
    "nll": "NLL",
}


def get_display_text(name: str, display_names: DisplayNames | None) -> str:
    """Returns the entry of `name` in `display_names`, or else a text that displays it literally."""
    return (display_names or {}).get(name, name.replace("$", r"\$"))


def get_metric_title(metric: str, display_names: DisplayNames) -> str:
    """Returns the display text of the column `metric`."""
    return get_display_text(metric, {**_METRIC_TITLES, **display_names})


def validate_display_text(text: str) -> None:
    """Raises `UserError` unless the maths in `text` has only commands that matplotlib draws.

    None of those reads a file or defines a macro, so the maths is safe in a LaTeX file too.
    """
    parts = re.split(_DOLLAR, text)
    if len(parts) % 2 == 0:
        raise UserError(f"The display name {text} has an unpaired $. Write \\$ for a dollar sign.")
    for maths in parts[1::2]:
        from matplotlib.mathtext import MathTextParser  # Slow to import.

        try:
            if match := re.search(r"(?<!\\)[%#&]|\^\^|\\\\", maths):
                raise ValueError(f"It may not contain {match[0]}")
            # The argument of \text would not be parsed.
            MathTextParser("path").parse("$" + re.sub(r"\\text\b", r"\\mathrm", maths) + "$")
        except ValueError as error:
            cause = re.sub(r"^\w+Exception: |\s*\(at char.*", "", str(error).splitlines()[-1])
            raise UserError(
                f"The display name {text!r} has invalid maths. {cause}. Use matplotlib's subset of "
                'LaTeX, in a raw string such as r"$\\alpha_1$".'
            ) from error


def convert_to_latex(text: str) -> str:
    """Returns LaTeX for the display text `text`. Everything but its maths is escaped."""
    return "$".join(
        part if index % 2 else escape_latex(part.replace(r"\$", "$"))
        for index, part in enumerate(re.split(_DOLLAR, text))
    )
