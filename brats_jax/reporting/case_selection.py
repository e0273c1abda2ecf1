"""Decides whether a report has images and of which cases, and keeps it within its size limit."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from brats_jax.data.cases import normalise_name
from brats_jax.errors import UserError, make_unknown_name_error
from brats_jax.reporting import MAX_IMAGE_COUNT, MIN_IMAGE_COUNT
from brats_jax.reporting.pages import JsonObject, encode_script_json
from brats_jax.runtime import threads

logger = logging.getLogger(__name__)
MAX_DATA_BYTES = 46_000_000  # With its text, a report then stays below 50 MB.
_RUN_MARKERS = "split.json", "fold0/split.json", "study.json"


class RenderError(UserError):
    """A case cannot be rendered. The message goes into the report, so it holds no scan's path."""


@dataclasses.dataclass(frozen=True)
class ImageOptions:
    """Which cases a report has images of.

    Attributes:
      count: The number of cases that the report selects (--pictures), or None for the default.
      case_names: Additional cases (--show).
      data: The location of the scans (--data).
      release: Their release (--release).
    """

    count: int | None = None
    case_names: Sequence[str] = ()
    data: str | None = None
    release: str | None = None

    def resolve_case_names(self, case_ids: Iterable[str]) -> list[str]:
        """Returns the `case_ids` that `case_names` names. A name may be a comma-separated list."""
        ids = {normalise_name(case_id): case_id for case_id in case_ids}
        groups = (
            [name] if normalise_name(name) in ids else name.split(",") for name in self.case_names
        )
        names = [name for group in groups for name in group if name.strip()]
        if unknown_names := [name for name in names if normalise_name(name) not in ids]:
            raise make_unknown_name_error(
                "case for --show", unknown_names[0], ids.values(), max_listed=8
            )
        return [ids[normalise_name(name)] for name in names]

    def select_cases(
        self, ranked: Iterable[tuple[str, str]], case_ids: Collection[str], output_directory: Path
    ) -> dict[str, str]:
        """Returns the cases to render, each with its reason, in order of priority.

        `ranked` yields (case id, reason) from the most informative case on.
        """
        count = self.count
        if count is None:
            default_count = min(max(len(case_ids) // 10, MIN_IMAGE_COUNT), MAX_IMAGE_COUNT)
            count = 0 if is_inside_run_directory(output_directory) else default_count
        selected: dict[str, str] = {}
        for case_id, reason in ranked:
            if len(selected) == count:
                break
            selected.setdefault(case_id, reason)
        named = dict.fromkeys(self.resolve_case_names(case_ids), "named with --show")
        return dict([*selected.items()][:MIN_IMAGE_COUNT]) | named | selected

    def explain_omission(self, output_directory: Path) -> list[str]:
        """Returns a note if a report in `output_directory` has no images by default."""
        if self.count is None and not self.case_names and is_inside_run_directory(output_directory):
            return [
                "A report inside a run or study directory has no images of scans by default, as "
                "those directories get shared. Give --pictures, or an --output elsewhere."
            ]
        return []


DEFAULT_IMAGES = ImageOptions()


def is_inside_run_directory(directory: Path) -> bool:
    """Returns whether `directory` or an ancestor is a run, a cross-validation or a study."""
    directory = directory.resolve()
    ancestors = directory, *directory.parents
    return any((path / marker).exists() for path in ancestors for marker in _RUN_MARKERS)


def render_within_limit(
    reasons: Mapping[str, str], render_case: Callable[[str], JsonObject], other_data: Any
) -> tuple[list[JsonObject], list[str]]:
    """Returns `render_case` of each case in `reasons`, and notes on the cases that were omitted.

    The cases share the bytes that `other_data` leaves. Each drops slices to fit its part, and if
    not even one slice fits, the remaining cases are omitted.
    """

    def count_bytes(value: Any) -> int:
        return len(encode_script_json(value).encode(errors="replace")) + 1

    def try_render(case_id: str) -> JsonObject | str:
        try:
            return render_case(case_id) | {"case": case_id, "reason": reasons[case_id]}
        except RenderError as error:
            return str(error)
        except (UserError, OSError) as error:  # Its paths can name the patient.
            logger.warning("No image of %s: %s", case_id, error)
            return "Their files could not be read; the command's output gives the cause."

    free_bytes, rendered, notes = MAX_DATA_BYTES - count_bytes(other_data), [], []
    failures = defaultdict(list)
    pending = threads.prefetch_map(try_render, reasons)
    with tqdm(pending, "Rendering", len(reasons), unit="case", delay=2, mininterval=1) as results:
        for index, (case_id, result) in enumerate(zip(reasons, results, strict=True)):
            if isinstance(result, str):
                failures[result].append(case_id)
                continue
            size, slices, remaining = count_bytes(result), result["slices"], len(reasons) - index
            while size > free_bytes / remaining and len(slices) > 1:
                size -= count_bytes(slices.pop())
            if size > free_bytes:
                notes.append(
                    f"{remaining} cases have no image, so that the report stays under 50 MB. "
                    "Lower --pictures."
                )
                break
            free_bytes -= size
            rendered.append(result)
    notes += [f"No image of {_abbreviate_list(ids)}. {cause}" for cause, ids in failures.items()]
    return rendered, notes


def _abbreviate_list(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
