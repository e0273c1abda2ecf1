"""The LaTeX table and the figures of a comparison."""

import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from support import command, read_csv

from brats_jax.compare.figures import make_curve_panels
from brats_jax.compare.methods import find_methods, resolve_spec
from brats_jax.errors import UserError
from brats_jax.reporting.display_names import convert_to_latex, validate_display_text
from brats_jax.runs.metrics import read_metrics

pytestmark = pytest.mark.slow


def test_the_table_has_each_arms_mean_and_sd_with_marks(seeded_study):
    lines = (seeded_study / "comparison/results.tex").read_text().splitlines()
    base, better, same, base_ece, better_ece, _ = (
        line.removesuffix(r" \\").split(" & ") for line in lines if r" $\pm$ 0" in line
    )
    dice = np.load(seeded_study / "dice.npy").mean(axis=1)  # By arm, patient and region.

    def format_scores(values):
        return rf"{values.mean():.3f} $\pm$ {values.std(ddof=1):.3f}"

    assert base == ["base", *map(format_scores, [*dice[0].T, dice[0].mean(axis=1)])]
    assert better[0] == r"Dice + $\lambda_1\,\mathcal{L}_\text{ACE}$ (50\%)"
    assert better[1].startswith(rf"\textbf{{{dice[1, :, 0].mean():.3f}}}")
    assert better[1].endswith(r"\rlap{$^\dagger$}")
    assert better[4].endswith(r"\rlap{$^{***}$}")
    assert (same[0], "rlap" in same[4]) == (r"\_same\$x\$\&", False)
    assert (base_ece[1][:7], better_ece[1][:16]) == ("0.00200", r"\textbf{0.00100}")
    means = read_csv(seeded_study / "comparison/means.csv")[0]
    assert (means["parameters"], means["GFLOP a patch"]) == ("1234", "0.500000")


def test_every_figure_is_written_in_both_formats(seeded_study):
    directory = seeded_study / "comparison/figures"
    names = {"training_curves", "paired_differences", "reliability", "thresholds"}
    names |= {"recall_by_size", "dice_by_size", "risk_coverage"}
    assert {path.stem for path in directory.glob("[!.]*")} == names
    for name in names:
        content = (directory / f"{name}.pdf").read_bytes()
        assert content.startswith(b"%PDF")
        assert b"/Type3" not in content
        assert ElementTree.parse(directory / f"{name}.svg").getroot().tag.endswith("svg")
        svg = (directory / f"{name}.svg").read_text("utf-8")
        assert "<!-- _same$x$&amp; -->" in svg
        assert r"\lambda_1" in svg


def test_a_training_curve_is_the_mean_and_range_of_the_seeds(seeded_study):
    (panel,) = make_curve_panels(find_methods([seeded_study])[0])
    logs = [read_metrics(seeded_study / f"base/seed{seed}") for seed in range(3)]
    losses, series = np.array([[r["loss"] for r in log] for log in logs]), panel.series[0]
    expected = [[1, 2, 3], losses.mean(0), losses.min(0), losses.max(0)]
    np.testing.assert_allclose([series.x, series.y, series.low, series.high], expected, rtol=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        r"$\input{a}$",
        r"$\text{\input{a}}$",
        "$a^^5c$",
        "$50%$",
        "$a&b$",
        r"$a\\b$",
        "${a$",
        "US$",
        "$\alpha$",
        "$$",
    ],
)
def test_maths_that_latex_could_misread_is_refused(text):
    with pytest.raises(UserError, match="display name"):
        validate_display_text(text)


def test_only_the_maths_of_a_display_name_is_left_unescaped():
    validate_display_text(text := r"\input{a} \$5 $\alpha=50\%$_")
    assert convert_to_latex(text) == r"\textbackslash{}input\{a\} \$5 $\alpha=50\%$\_"


def test_a_flag_renames_a_method_or_a_metric(seeded_study, tmp_path, capsys):
    spec = resolve_spec([seeded_study], display_names=["base=$a=1$", "ece=Error"])
    assert spec.display_names.keys() == {"better", "base", "ece"}
    assert spec.display_names["base"] == "$a=1$"
    assert command("compare", seeded_study, "--display_name=bass=A", f"--output={tmp_path}") == 2
    assert "Did you mean 'base'" in capsys.readouterr().err


def test_scoring_files_imports_neither_matplotlib_nor_jax():
    imports = "import sys, brats_jax.evaluate.files, brats_jax.compare.run"
    check = "sys.exit(bool({'matplotlib', 'jax'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", f"{imports}; {check}"]).returncode == 0
