"""A run's `report.html`, which is kept up to date while it trains."""

import contextlib
import json
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from brats_jax.config.schema import dump_section
from brats_jax.errors import UserError
from brats_jax.reporting import caveats
from brats_jax.reporting.curves import encode_curves
from brats_jax.reporting.pages import ReportSection, get_display_name, write_report
from brats_jax.reporting.score_grid import ScoreGrid
from brats_jax.reporting.tables import Table
from brats_jax.runs import checkpoints
from brats_jax.runs.directory import Run
from brats_jax.runs.metrics import is_finished, read_metrics
from brats_jax.runtime import distributed
from brats_jax.runtime.output_kinds import RUN
from brats_jax.train.utilisation import describe_utilisation
from brats_jax.train.validation import STORED_METRICS

MIN_REFRESH_SECONDS, MAX_REFRESH_SECONDS = 2.0, 30.0


@contextlib.contextmanager
def keep_report_current(run: Run, extra_sections: Sequence[ReportSection] = ()) -> Iterator[None]:
    """Rewrites the report of `run` from its files, in a thread of process 0 and at the end."""
    if not distributed.is_primary():
        yield
        return
    has_ended = threading.Event()

    def try_writing(*, is_running: bool) -> None:
        # A report's failure must neither stop training nor hide why it stopped.
        with contextlib.suppress(UserError, OSError):
            write_run_report(run, extra_sections, is_running=is_running)

    def write_periodically() -> None:
        seconds = MIN_REFRESH_SECONDS
        while not has_ended.wait(seconds):
            try_writing(is_running=True)
            seconds = min(2 * seconds, MAX_REFRESH_SECONDS)

    thread = threading.Thread(target=write_periodically, daemon=True)
    thread.start()
    try:
        try:
            yield
        finally:
            has_ended.set()
            thread.join()
    except UserError:
        try_writing(is_running=False)
        raise
    write_run_report(run, extra_sections)


def write_run_report(
    run: Run, extra_sections: Sequence[ReportSection] = (), *, is_running: bool = False
) -> None:
    """Writes the `report.html` of `run`. While `is_running`, the page reloads itself."""
    records, train = read_metrics(run.directory), run.settings.train
    progress = f"step {records[-1]['step'] if records else 0} of {train.steps}"
    if is_running:
        status = f"Training, at {progress} on {time.strftime('%Y-%m-%d %H:%M:%S %Z')}."
    elif is_finished(run.directory, train.steps, train.patience):
        status = f"Finished at {progress}."
    else:
        status = f"Stopped after {progress}."
    if records and all("steps_averaged" in record for record in records):  # Not in format 1.
        status += " Each loss is a mean over the steps since the log line before."
    data = encode_curves(records) | {"reloadAfter": MAX_REFRESH_SECONDS if is_running else 0}
    notes = [status, *describe_utilisation(records[-1] if records else {})]
    sections = [ReportSection("Training", notes, widget=("curves", data)), *extra_sections]
    if best := checkpoints.read_best_info(run.directory):
        sections.append(_create_validation_section(best))
    config = json.dumps(dump_section(run.settings), indent=2)
    sections.append(ReportSection("Config", code=config, is_collapsed=True))
    write_report(run.directory, f"Run {get_display_name(run.directory)}", sections, RUN)


def _create_validation_section(best: dict[str, Any]) -> ReportSection:
    rows = [{**row, "caveats": caveats.get_case_caveats(row["case"], {})} for row in best["cases"]]
    summary = [*best["dice"].values(), best["score"], caveats.summarise_caveats(rows)]
    grid = ScoreGrid.from_rows(rows, [metric for metric in STORED_METRICS if metric in rows[0]])
    return ReportSection(
        f"Validation of the best weights, at step {best['step']}",
        ["Dice on whole volumes, before post-processing.", *caveats.explain_caveats(rows)],
        Table([*best["dice"], "mean", "caveats"], [summary]),
        widget=("cases", grid.encode_grid() | {"pictures": []}),
    )
