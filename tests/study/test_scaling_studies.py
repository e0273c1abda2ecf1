import json
import math
import shutil

import numpy as np
import pytest
from scipy import stats
from support import command, read_csv

from brats_jax.config.studies import ScalingOptions, load_study
from brats_jax.runtime.subprocesses import Worker
from brats_jax.study import scaling_laws as laws
from brats_jax.study.grid import plan_trials
from brats_jax.study.measurements import count_steps_to_target
from brats_jax.train.launch import DataSources
from brats_jax.train.plan import make_plan
from brats_jax.train.utilisation import count_step_flops

X = np.array([1.0, 2, 4, 8])


def plan_study(name, phantoms, **options):
    study, _ = load_study(name, "quick", ScalingOptions(**options))
    overrides = options.get("overrides", {})
    trials = plan_trials(study, "quick", overrides, DataSources(str(phantoms)), phantoms / "absent")
    return {trial.method: trial for trial in trials}


@pytest.mark.parametrize(
    ("law", "y", "expected"),
    [
        (laws.POWER_LAW, 0.4 * X**-0.3, [0.3, 0.4]),
        (laws.PARABOLA, np.exp(-1 - 0.2 * np.log(X) + 0.1 * np.log(X) ** 2), [0.1, -0.2, -1]),
        (laws.CRITICAL_BATCH, 100 * (1 + 6 / X), [100, 6]),
        (laws.AMDAHL, 50 * X / (1 + 0.1 * (X - 1)), [0.1, 50]),
    ],
)
def test_law_recovers_its_parameters(law, y, expected):
    fit = laws.fit_law(law, X, y[:, None, None] * np.array([0.99, 1, 1.01])[None, :, None])
    assert fit.parameters.value == pytest.approx(expected)
    assert fit.curve.value[[0, -1]] == pytest.approx(y[[0, -1]])
    assert (fit.curve.low < fit.curve.value).all()
    assert (fit.curve.value < fit.curve.high).all()


def test_interval_of_a_mean_is_students():
    values = np.random.default_rng(0).normal(size=6)
    _, low, high = laws.estimate_statistic(lambda means: means, values[None, None])
    assert [*low, *high] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_intervals_of_step_counts_are_positive():
    steps = np.array([[140.0, 226], [111, 163], [70, 80]])[..., None]
    value, low, high = laws.estimate_positive_statistic(lambda means: means, steps)
    # With two seeds the standard error of the log is half the log of their ratio, and t is 12.706.
    assert value[2] == pytest.approx(75)
    assert [low[2], high[2]] == pytest.approx(75 * (80 / 70) ** np.array([-6.353, 6.353]), 1e-4)
    assert (laws.fit_law(laws.CRITICAL_BATCH, np.array([2.0, 4, 8]), steps).curve.low > 0).all()


def test_exponents_interval_covers_the_truth():
    rng, miss_count = np.random.default_rng(0), 0
    for _ in range(200):
        noise = rng.normal(0, 0.05, (4, 3, 1)) + rng.normal(0, 0.1, (4, 1, 6))
        fit = laws.fit_law(laws.POWER_LAW, X, (0.4 * X**-0.3)[:, None, None] * np.exp(noise))
        miss_count += not fit.parameters.low[0] < 0.3 < fit.parameters.high[0]
    assert miss_count <= 10


def test_steps_to_target_are_interpolated():
    records = [{"step": 10, "validation/dice": 0.4}, {"step": 15}]
    records += [{"step": 20, "validation/dice": 0.8}, {"step": 30, "validation/dice": 0.5}]
    assert count_steps_to_target(records, 0.7) == pytest.approx(17.5)
    assert math.isnan(count_steps_to_target(records, 0.9))


def test_case_counts_halve(phantoms):
    trials = plan_study("scaling_cases", phantoms, count_training_cases=lambda _: 20)
    assert [trial.settings.data.max_train_cases for trial in trials.values()] == [5, 10, 20]


def test_widths_get_equal_flops_under_an_override_of_the_steps(phantoms):
    overrides = {"train.steps": 500, "model.levels": 2}
    trials = plan_study("scaling_width", phantoms, values=[8, 16], overrides=overrides)
    schema = trials["width8"].data.cases[0].release.scheme
    narrow, wide = (make_plan(trial.settings, schema) for trial in trials.values())
    assert wide.settings.train.steps == 500
    totals = [p.settings.train.steps * count_step_flops(p, p.phases[0]) for p in (narrow, wide)]
    assert totals[0] == pytest.approx(totals[1], rel=0.01)


@pytest.mark.parametrize(("optimizer", "ratio"), [("sgd", 4), ("adam", 2)])
def test_learning_rate_follows_the_batch(optimizer, ratio, phantoms):
    overrides = {"optimizer.name": optimizer}
    trials = plan_study("scaling_batch", phantoms, values=[4, 16], overrides=overrides)
    small, large = (trial.settings.optimizer.learning_rate for trial in trials.values())
    assert (small, large) == pytest.approx((0.01, 0.01 * ratio))


def test_strong_scaling_splits_patches_beyond_the_batch(phantoms):
    trials = plan_study("scaling_devices", phantoms, values=[4, 16])
    layouts = {
        name: (t.device_count, t.settings.tasks["main"].batch, t.settings.train.spatial_partitions)
        for name, t in trials.items()
    }
    assert layouts == {
        "strong4": (4, 4, 1),
        "strong16": (16, 4, 4),
        "weak4": (4, 16, 1),
        "weak16": (16, 64, 1),
    }


def test_device_study_fits_the_steady_throughput(phantoms, tmp_path, monkeypatch):
    def write_metrics(worker, _, arguments, log_path):
        count = int(worker.variables["JAX_NUM_CPU_DEVICES"])
        rates = 1.0, 60 * count / (1 + 0.5 * (count - 1))  # The first record includes compilation.
        records = [{"step": 1, "phase": "main", "samples_per_second": rate} for rate in rates]
        lines = "".join(json.dumps(record) + "\n" for record in records)
        log_path.with_name("metrics.jsonl").write_text(lines)

    monkeypatch.setattr(Worker, "run_command", write_metrics)
    arguments = "--base=omnet:demo", "--values=1,2,3", f"--data={phantoms}", f"--workdir={tmp_path}"
    assert command("study", "--config=scaling_devices", *arguments) == 0
    fit = [float(row["estimate"]) for row in read_csv(tmp_path / "curve/fit.csv")]
    assert fit == pytest.approx([0.5, 60] * 2)
    monkeypatch.setattr(Worker, "run_command", lambda *_: "A finished trial ran again.")
    assert command("study", "--config=scaling_devices", "--cell=0", *arguments) == 0


def test_case_study_plots_the_evaluations_errors(phantoms, evaluations, tmp_path, monkeypatch):
    def write_outputs(worker, name, arguments, log_path):
        is_small = "cases1/" in str(log_path)
        if name == "train":
            split = {
                "train": [{"id": "", "patient": ""}] * (1 if is_small else 4),
                "validation": [],
            }
            log_path.with_name("split.json").write_text(json.dumps(split))
        else:
            shutil.copytree(
                evaluations / ("a" if is_small else "b"), log_path.parent / "evaluation"
            )

    monkeypatch.setattr(Worker, "run_command", write_outputs)
    monkeypatch.setattr("brats_jax.reporting.analyses.write_figure", lambda *_: None)
    arguments = "--values=1,100", "--seeds=0", f"--data={phantoms}", f"--workdir={tmp_path}"
    assert command("study", "--config=scaling_cases", *arguments) == 0
    points = read_csv(tmp_path / "curve/points.csv")
    assert [row["training cases"] for row in points] == ["1", "4"]
    dice = [float(row["mean Dice"]) for row in read_csv(tmp_path / "comparison/means.csv")]
    errors = [float(row["1 - mean Dice"]) for row in points]
    assert np.add(dice, errors) == pytest.approx(1, abs=1e-5)
    exponent = float(read_csv(tmp_path / "curve/fit.csv")[0]["estimate"])
    assert exponent == pytest.approx(math.log(errors[0] / errors[1], 4), abs=1e-3)
    assert (tmp_path / "curve/curve.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=recipe", "--values=1,2"], "recipe takes neither"),
        (["--config=scaling_cases", "--values=5"], "two or more"),
        (["--config=scaling_cases", "--values=a"], "got 'a'"),
        (["--config=scaling_batch", "--target_dice=80"], "got 80"),
    ],
)
def test_invalid_scaling_flags_are_refused(arguments, message, tmp_path, capsys):
    assert command("study", *arguments, f"--workdir={tmp_path}") == 2
    assert message in capsys.readouterr().err
