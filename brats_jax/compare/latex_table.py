"""A comparison's results as a booktabs table, with a block of rows for each metric."""

from collections.abc import Sequence

import numpy as np

from brats_jax.compare.differences import PairedTest
from brats_jax.compare.paired_scores import PairedScores
from brats_jax.compare.spec import MEAN, ComparisonSpec
from brats_jax.reporting import caveats
from brats_jax.reporting.display_names import convert_to_latex, get_display_text, get_metric_title
from brats_jax.reporting.tables import count_decimals, escape_latex

_ARROWS = {True: r" $\downarrow$", False: r" $\uparrow$", None: ""}  # By `is_lower_better`.
_STAR_LEVELS = (0.05, 0.01, 0.001)


def format_results_table(
    scores: PairedScores, spec: ComparisonSpec, tests: Sequence[PairedTest]
) -> str:
    """Returns the mean and SD of `scores` by region, as a table as wide as the line.

    Each method is marked by its `tests` against its baseline in `spec`, or else the first method.
    """
    regions, baselines = scores.reported_regions, dict[str, str]()
    for method, baseline in spec.list_pairs(scores.rows):
        baselines.setdefault(method, baseline)
    tests = [test for test in tests if baselines[test.method] == test.baseline]
    marks = {(test.method, test.metric, test.region): _format_mark(test) for test in tests}

    def format_name(name: str) -> str:
        return convert_to_latex(get_display_text(name, spec.display_names))

    header = ["Method", *("Mean" if region == MEAN else escape_latex(region) for region in regions)]
    lines = [
        r"% Needs \usepackage{booktabs}, and amsmath or amssymb if the names' maths does.",
        r"\noindent\begin{minipage}{\linewidth}\footnotesize\setlength{\tabcolsep}{4pt}",
        r"\begin{tabular*}{\linewidth}{@{\extracolsep{\fill}}l" + "c" * len(regions) + "}",
        r"\toprule",
        " & ".join(header) + r" \\",
    ]
    for metric in spec.all_metrics:
        title = convert_to_latex(get_metric_title(metric, spec.display_names))
        arrow = _ARROWS[scores.describe_metric(metric).is_lower_better]
        lines += [
            r"\midrule",
            rf"\multicolumn{{{len(header)}}}{{@{{}}l}}{{\emph{{{title}}}{arrow}}} \\",
        ]
        for method, cells in _format_scores(scores, metric, regions).items():
            marked = (x + marks.get((method, metric, r), "") for r, x in cells.items())
            lines.append(" & ".join([format_name(method), *marked]) + r" \\")

    note = f"Mean $\\pm$ SD over {scores.patient_count} patients, each averaged over any seeds."
    note += " The best mean is bold."
    if tests:
        names = list(map(format_name, dict.fromkeys(baselines.values())))
        note += f" Paired tests against {names[0] if len(names) == 1 else 'each baseline'}: "
        note += ", ".join(f"$^{{{'*' * n}}}p<{level}$" for n, level in enumerate(_STAR_LEVELS, 1))
        note += ", with Holm's correction."
    if any(test.corrected_p_value is None for test in tests):
        note += r" $^\dagger p<0.05$, exploratory and not corrected."
    note += f" Scored by the rules of {escape_latex(scores.rules)}."
    for method, rows in scores.rows.items():
        if summary := caveats.summarise_caveats(rows):
            note += f" {format_name(method)}: {escape_latex(summary)}."
    lines += [r"\bottomrule", r"\end{tabular*}\par\smallskip", note, r"\end{minipage}", ""]
    return "\n".join(lines)


def _format_scores(
    scores: PairedScores, metric: str, regions: Sequence[str]
) -> dict[str, dict[str, str]]:
    """Returns the cells of `metric` by method and region. Means that print alike tie."""
    values = {
        region: np.array([scores.get_seed_scores(m, metric, region).mean(0) for m in scores.rows])
        for region in regions
    }
    means = {region: x.mean(axis=1) for region, x in values.items() if x.size}
    largest = max(np.abs(x).max() for x in means.values())
    properties = scores.describe_metric(metric)
    decimals = count_decimals(largest) if largest < 1 and not properties.is_count else 1
    if 1 <= largest < 10:
        decimals = 3 if properties.max_value == 1 else 2
    cells = {method: dict.fromkeys(regions, "--") for method in scores.rows}
    for region, region_means in means.items():
        texts = [f"{mean:z.{decimals}f}" for mean in region_means]
        best = texts[(np.argmin if properties.is_lower_better else np.argmax)(region_means)]
        has_best = properties.is_lower_better is not None and len(texts) > 1
        for method, text, patients in zip(scores.rows, texts, values[region], strict=True):
            cell = text.replace("-", "$-$")
            if has_best and text == best:
                cell = rf"\textbf{{{cell}}}"
            if len(patients) > 1:
                cell += rf" $\pm$ {patients.std(ddof=1):.{decimals}f}"
            cells[method][region] = cell
    return cells


def _format_mark(test: PairedTest) -> str:
    """The mark has no width, so that the numbers of a column stay aligned."""
    if not test.is_significant:
        return ""
    if test.corrected_p_value is None:
        return r"\rlap{$^\dagger$}"
    star_count = sum(test.corrected_p_value < level for level in _STAR_LEVELS)
    return rf"\rlap{{$^{{{'*' * star_count}}}$}}"
