"""A user's metric, through `evaluate` and `compare`."""

import re
import shutil

import numpy as np
import pytest
from support import ROOT, STORED_RUN, command, read_csv

from brats_jax.compare.methods import has_current_metrics
from brats_jax.compare.spec import ComparisonSpec
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.errors import UserError
from brats_jax.evaluate.custom_metrics import load_metrics
from brats_jax.evaluate.files import evaluate_files
from brats_jax.runs.metrics import read_metrics

SOURCE = """
import numpy as np

def Wrong_ml(predicted, truth, spacing):
    return (predicted ^ truth).sum() * np.prod(spacing) / 1000

def bias_fp(y_true, y_pred, region):
    return np.nan if region == "ET" else int(y_pred.sum()) - int(y_true.sum())

def fails(predicted, truth):
    return 1 / 0

def returns_mask(predicted, truth):
    return predicted

def dice(predicted, truth):
    return 1

def sharpness(probability, truth):
    return probability.max()

def has_option(predicted, truth, tolerance):
    return tolerance
"""


@pytest.fixture
def metric_file(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path / "mine.py"


def run_evaluate(evaluations, predictions, output_directory, *metrics):
    return command(
        *("evaluate", f"--predictions={evaluations / predictions}", "--release=2021"),
        *(f"--data={evaluations}/list.csv", f"--output={output_directory}", "--pictures=0"),
        *(f"--metric={metric}" for metric in metrics),
    )


def test_a_metric_goes_through_evaluate_and_compare(
    evaluations, metric_file, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("brats_jax.reporting.analyses.write_figure", lambda *arguments: None)
    metrics = f"{metric_file}:Wrong_ml", f"{metric_file}:bias_fp"
    directories = [tmp_path / name / "evaluation" for name in ("noisy", "clean")]
    for directory in directories:
        assert run_evaluate(evaluations, directory.parent.name, directory, *metrics) == 0
    whole, _, enhancing = read_csv(directories[0] / "cases.csv")[:3]
    assert (float(whole["wrong_ml"]), float(whole["bias_fp"])) == ((12 + 65) / 1000, 12 - 65)
    assert enhancing["bias_fp"] == ""

    flags = f"--output={tmp_path}/out", "--pictures=0", "--metric=bias_fp"
    assert command("compare", *directories, f"--primary={metrics[0]}:WT", *flags) == 0
    first, *others = read_csv(tmp_path / "out/differences.csv")
    assert (first["metric"], first["region"], first["better on"]) == (
        "wrong_ml",
        "WT",
        "1 of 3 patients",
    )
    assert float(first["difference"]) < 0
    assert [row["region"] for row in others if row["metric"] == "bias_fp"] == ["mean", "WT", "TC"]
    assert "Whether a lower bias_fp is better is unknown" in capsys.readouterr().out

    assert command("compare", directories[0], evaluations / "b", *flags) == 2
    assert "with --metric=FILE.py:bias_fp" in capsys.readouterr().err
    assert has_current_metrics(tmp_path / "noisy", ComparisonSpec(metrics))
    assert not has_current_metrics(tmp_path / "noisy", ComparisonSpec(["ece"]))

    (tmp_path / "edited.py").write_text(SOURCE.replace("/ 1000", "/ 10"))
    edited = f"{tmp_path}/edited.py:Wrong_ml"
    assert not has_current_metrics(tmp_path / "noisy", ComparisonSpec(primary=edited))
    assert run_evaluate(evaluations, "clean", directories[1], edited) == 0
    assert command("compare", *directories, "--metric=wrong_ml", flags[0]) == 2
    assert "code of the metric wrong_ml differs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fails", "mine.py, line 11: ZeroDivisionError"),
        ("returns_mask", "must return one number"),
        ("dice", "cannot be 'dice'"),
        ("sharpness", "Evaluate with --run"),
        ("has_option", "parameter 'tolerance'"),
        ("fail", "Did you mean 'fails'"),
    ],
)
def test_a_faulty_metric_ends_the_evaluation(
    evaluations, metric_file, tmp_path, capsys, name, message
):
    assert run_evaluate(evaluations, "noisy", tmp_path / "out", f"{metric_file}:{name}") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out/cases.csv").exists()


@pytest.mark.slow
def test_a_stored_study_gains_a_metric_without_training(
    phantoms, metric_file, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("brats_jax.reporting.analyses.write_figure", lambda *arguments: None)
    fixtures = STORED_RUN.with_name("format2")
    workdir = shutil.copytree(fixtures / "study", tmp_path / "study")
    options = dict(
        metrics=["ece"], primary=f"{metric_file}:Wrong_ml:ET", display_names={"wrong_ml": "$V$"}
    )
    source = (fixtures / "study.py").read_text()
    (tmp_path / "study.py").write_text(
        source.replace(', "stopped": Arm("unet2d", inside)}', f"}}, **{options}")
    )
    flags = f"--config={tmp_path}/study.py:demo", f"--data={phantoms}", f"--workdir={workdir}"
    for is_done in (False, True):
        assert command("study", *flags) == 0
        assert ("done already" in capsys.readouterr().out) == is_done
    (means,) = read_csv(workdir / "comparison/means.csv")
    assert float(means["wrong_ml"]) > 0 < float(means["ece"])
    assert r"\emph{$V$} $\downarrow$" in (workdir / "comparison/results.tex").read_text()
    assert read_metrics(workdir / "done/seed0") == read_metrics(fixtures / "study/done/seed0")


def test_the_manuals_metric_is_a_volume_in_millilitres(tmp_path):
    manual = (ROOT / "docs/scores.md").read_text("utf-8")
    (tmp_path / "mine.py").write_text(re.findall("```python\n(.*?)```", manual, re.S)[0])
    (metric,) = load_metrics([f"{tmp_path}/mine.py:volume_error"])
    assert metric.record.is_lower_better
    assert metric.function(np.ones(10, bool), np.ones(60, bool), (1, 2, 5)) == 0.5


def test_the_direction_is_inferred_unless_it_is_declared():
    def jaccard(a, b):
        return (a & b).sum() / (a | b).sum()

    def missed(predicted, truth):
        return (truth & ~predicted).sum()

    def squared_error(probabilities, mask):
        return np.mean((probabilities - mask) ** 2)

    def volume(predicted):
        return predicted.sum()

    def declared(predicted):
        return predicted.sum()

    declared.lower_is_better = True
    metrics = load_metrics(["hd95", jaccard, missed, squared_error, volume, declared])
    assert [m.record.is_lower_better for m in metrics] == [False, True, True, None, True]
    with pytest.raises(UserError, match="Did you mean 'hd95'"):
        load_metrics(["hd96"])


@pytest.mark.parametrize(
    ("primary", "expected"),
    [
        ("dice", ("dice", "mean")),
        ("mine:TC", ("mine", "TC")),
        ("a:b/my file.py:mine", ("mine", "mean")),
        ("package.module:mine:left: upper", ("mine", "left: upper")),
    ],
)
def test_the_primary_metric_is_split_from_its_region(primary, expected):
    assert ComparisonSpec(primary=primary).primary_score == expected


def test_results_are_returned_without_an_output_directory(evaluations):
    def true_count(predicted, truth):
        return truth.sum()

    cases = find_cases(evaluations / "list.csv", "2021")
    result = evaluate_files(evaluations / "noisy", cases, None, metrics=[true_count])
    stored = read_csv(evaluations / "a/cases.csv")
    assert result.mean_dice == pytest.approx(np.mean([float(r["dice"]) for r in stored]), abs=1e-6)
    assert result.cases.records[0]["true_count"] == 12 * 14 * 14 + 64
    assert len(result.lesions.rows) == len(read_csv(evaluations / "a/lesions.csv"))
    assert "<script>" not in result.cases._repr_html_()
    assert "<th>mean Dice</th>" in result._repr_html_()
