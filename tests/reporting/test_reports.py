"""The content of reports and images. `test_browser.py` clicks through them."""

import itertools
import json
import re
import shutil
import signal
import time

import numpy as np
import pytest
from PIL import Image
from report_cases import FALSE_POSITIVES, NAME
from scipy import ndimage
from support import LPS, SLICES, TINY_SLICES, command, file_of, plan_of, read_csv, save, voxels
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from brats_jax.data.cache import cache_cases
from brats_jax.data.grids import Grid
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.labels import RELEASES
from brats_jax.reporting import case_selection, overlays
from brats_jax.reporting.background_slices import BackgroundSlices, extract_slice
from brats_jax.reporting.curves import encode_curves
from brats_jax.reporting.evaluation_section import make_cases_section
from brats_jax.reporting.pages import get_display_name
from brats_jax.reporting.score_grid import ScoreGrid
from brats_jax.runs.directory import open_run
from brats_jax.runs.metrics import read_metrics
from brats_jax.scoring.failures import find_lesion_errors
from brats_jax.scoring.rules import get_rules
from brats_jax.scoring.scores import score_labels
from brats_jax.train import report
from brats_jax.train.mean_losses import MeanLosses
from brats_jax.train.patch_images import load_augmented_patches


def read_widget_data(directory):
    """Returns the data of the report's widget of cases."""
    page = (directory / "report.html").read_text("utf-8")
    return json.loads(re.findall(r'data-widget="(?:cases|differences)">(.*?)</script>', page)[0])


def list_rendered_cases(directory):
    return [image["case"] for image in read_widget_data(directory)["pictures"]]


def run_evaluate(source, output, *flags):
    arguments = f"--predictions={source}/noisy", f"--data={source}/list.csv", f"--output={output}"
    return command("evaluate", *arguments, "--release=2021", *flags)


def test_a_case_name_is_never_a_formula(evaluations):
    assert read_csv(evaluations / "a/cases.csv")[0]["case"] == "'" + NAME


@pytest.mark.parametrize(
    ("release", "year"),
    [("2021", "2023"), ("2024-gli", "2024"), ("2024-ped", "2024"), ("2026-met", "2026")],
)
def test_rendered_lesions_match_the_counts(release, year):
    rng, schema = np.random.default_rng(0), RELEASES[release].scheme
    rules = get_rules(RELEASES[release], year)
    grid = Grid((64, 72, 80), np.diag([1.0, -1.2, 1.1, 1])[[2, 0, 1, 3]])
    truth, predicted = np.zeros((2, *grid.oriented_shape), np.uint8)
    for volumes in [[truth], [predicted], [truth, predicted]] * 7:
        origin, tissue = rng.integers(0, 60, 3), rng.integers(1, len(schema.tissues))
        for volume in volumes:
            volume[tuple(slice(c, c + rng.integers(2, 7)) for c in origin)] = tissue
    in_file = grid.unorient_array(predicted), grid.unorient_array(truth)
    scores = score_labels(*in_file, schema.tissues, grid.file_spacing, rules)
    assert min(scores["WT"]["lesion_fp"], scores["WT"]["lesion_fn"]) > 0
    for region, errors in find_lesion_errors(predicted, truth, schema.tissues, grid, rules).items():
        kinds = [failure.kind for failure in errors.failures]
        counts = len(errors.true_positive_dice), kinds.count("false"), kinds.count("missed")
        assert counts == tuple(scores[region][f"lesion_{name}"] for name in ("tp", "fp", "fn"))
        inside = np.isin(schema.tissues, rules.regions[region].tissues)
        for kind, coordinates, _ in errors.failures:
            assert inside[(predicted if kind == "false" else truth)[tuple(coordinates.T)]].all()


def test_each_false_positive_has_a_marker_and_a_slice(evaluations):
    (case,) = (p for p in read_widget_data(evaluations / "a")["pictures"] if p["case"] == NAME)
    complete = case["panes"][0]["regions"][0]
    assert complete["lesions"] == [["missed", 64, 0]] + [["false", 1, 0]] * len(FALSE_POSITIVES)
    axial = [view for view in case["slices"] if view["plane"] == "axial"]
    markers = {
        (view["index"], *r[1:3]) for view in axial for r in view["layers"][0][0]["rings"] if r[0]
    }
    # The crop shifts them all equally.
    offsets = np.array(sorted(markers)) - sorted((z, x, y) for x, y, z in FALSE_POSITIVES)
    assert (offsets == offsets[:1]).all()
    assert offsets[0, 0] == 0
    for view in case["maps"]:
        layer = view["layers"][0][0]
        pixels = np.repeat(layer["runs"][::2], layer["runs"][1::2]).reshape(view["voxels"][::-1])
        assert len(layer["rings"]) == 1 + len(FALSE_POSITIVES)
        assert all(pixels[top, left] & (4 if n else 8) for n, left, top, *_ in layer["rings"])


@pytest.mark.parametrize("marker", ["split.json", "study.json", "fold0/split.json"])
def test_no_scan_goes_into_a_run_directory(marker, evaluations, tmp_path, capsys):
    (tmp_path / marker).parent.mkdir(exist_ok=True)
    (tmp_path / marker).touch()
    output = tmp_path / "deep/inside"
    assert run_evaluate(evaluations, output) == 0
    assert "no images of scans by default" in capsys.readouterr().out
    for name in ("report.html", "summary.json"):
        assert not re.search("data:image/|list.csv", (output / name).read_text("utf-8"))
    if marker == "split.json":
        assert run_evaluate(evaluations, output, "--show=B, c") == 0
        assert list_rendered_cases(output) == ["b", "c"]
        assert run_evaluate(evaluations, output, "--pictures=2") == 0
        assert list_rendered_cases(output) == ["c", NAME]
        assert run_evaluate(evaluations, output, "--show=nobody") == 2
        assert (output / "cases.csv").exists()
        assert command("compare", evaluations / "a", evaluations / "b", f"--output={tmp_path}") == 0
        assert not list_rendered_cases(tmp_path)


def test_a_report_has_the_worst_and_the_named_cases_within_its_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(case_selection, "MAX_DATA_BYTES", 200_000)
    rng, metrics = np.random.default_rng(0), ["dice", "hd95", "nsd"]
    rows = [
        {"case": f"c{i}", "region": "WT", "caveats": []} | {m: rng.random() for m in metrics}
        for i in range(300)
    ]
    worst = {min(rows, key=lambda r: r[m] * (-1 if m == "hd95" else 1))["case"] for m in metrics}
    named, grid = ["c5", "c299"], ScoreGrid.from_rows(rows, metrics)
    for count, slices, is_complete in [(5, 10, True), (40, 4, True), (300, 1, False)]:
        options = case_selection.ImageOptions(count, named)
        section = make_cases_section(
            grid, lambda _: {"slices": ["x" * 1000] * 10}, options, tmp_path
        )
        rendered = section.widget[1]["pictures"]
        assert len(json.dumps(section.widget[1], separators=",:")) <= 200_000
        assert {image["case"] for image in rendered} >= {*worst, *named}
        assert len(rendered[0]["slices"]) == slices
        assert (len(rendered) >= count) == is_complete == (not section.notes)


def test_a_comparison_explains_missing_images(evaluations, tmp_path, capsys):
    def run_compare(*flags):
        directories = tmp_path / "a", tmp_path / "b"
        assert command("compare", *directories, f"--output={tmp_path}/out", *flags) == 0
        return list_rendered_cases(tmp_path / "out"), capsys.readouterr().out

    shutil.copytree(evaluations, tmp_path, dirs_exist_ok=True)
    for name in "ab":
        summary = tmp_path / name / "summary.json"
        summary.write_text(summary.read_text("utf-8").replace("list.csv", "moved.csv"), "utf-8")
    cases, printed = run_compare()
    assert not cases
    assert "Name those with --data" in printed
    data = f"--data={evaluations}/list.csv"
    assert run_compare(data)[0][0] == NAME
    shutil.copy(tmp_path / "clean/b.nii.gz", tmp_path / f"clean/{NAME}.nii.gz")
    cases, printed = run_compare(data)
    assert NAME not in cases
    assert "no longer give the Dice of b" in printed
    shutil.rmtree(tmp_path / "clean")
    assert "predictions of b are not where" in run_compare(data)[1]
    assert (
        command("compare", *[tmp_path / "a"] * 2, "--data=nowhere", f"--output={tmp_path}/o") == 2
    )


def test_no_image_shows_a_face(tmp_path):
    """A head of 2 mm voxels, whose tumour lies just behind the bone and its nose."""
    x, y, z = np.indices((96, 110, 90)) * 2.0
    radius = np.sqrt((x - 96) ** 2 + (y - 120) ** 2 + (z - 90) ** 2)
    nose = (abs(x - 96) < 8) & (y > 18) & (y < 45) & (abs(z - 80) < 16)
    head = np.select([radius < 66, radius < 73, (radius < 80) | nose], [500, 30, 700])
    noisy = (head + np.random.default_rng(0).uniform(1, 40, head.shape)).astype(np.int16)
    tumour = np.sqrt((x - 96) ** 2 + (y - 66) ** 2 + (z - 84) ** 2) < 10
    depth_mm = ndimage.distance_transform_edt(head > 0, 2).T

    background = BackgroundSlices(
        {"t1ce": noisy.T}, tumour.T, (2, 2, 2), is_stripped=False, crop=False
    )
    is_visible = np.array([background.render_slices(0, index)["t1ce"] for index in range(90)]) > 0
    assert is_visible[tumour.T].all()
    assert depth_mm[is_visible].min() > 6  # It is 10 within a slice, and less across slices.
    assert not is_visible[nose.T & (radius.T > 74)].any()

    name = "BraTS-MEN-RT-0001-1"
    save(tmp_path / name / f"{name}_t1c.nii.gz", noisy, LPS * [2, 2, 2, 1])
    for path in (f"{name}/{name}_gtv.nii.gz", f"predictions/{name}.nii.gz"):
        save(tmp_path / path, tumour.astype(np.uint8), LPS * [2, 2, 2, 1])
    arguments = f"--predictions={tmp_path}/predictions", f"--data={tmp_path / name}"
    assert command("evaluate", *arguments, f"--output={tmp_path}/out") == 0
    (case,) = read_widget_data(tmp_path / "out")["pictures"]
    assert {view["plane"] for view in case["slices"] + case["maps"]} == {"axial"}
    assert not case["maps"][0]["brain"]
    assert "no face" in case["notes"][0]


def test_predict_writes_images_only_on_request(slice_run, phantoms, tmp_path):
    case = file_of(phantoms, 0, "seg").parent
    predict = "predict", f"--run={slice_run}", f"--data={case}", f"--output={tmp_path}"
    assert command(*predict, "--pictures") == 0
    image = np.array(Image.open(tmp_path / f"pictures/{case.name}.png"))[60:]  # Below the legend.
    assert voxels(tmp_path / f"{case.name}.nii.gz").any()
    assert (image == list(bytes.fromhex(overlays.COLOURS[0][1:]))).all(-1).sum() > 500
    assert command(*predict) == 0
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.slow
def test_rendered_patches_are_augmented(phantoms):
    def make_patches(probability):
        plan = plan_of("fen_msffn:demo", SLICES | {"augment.drop_sequences": probability})
        cases = cache_cases(find_cases(phantoms), plan.network.schema, 1.0)
        return np.array([image for image, _ in load_augmented_patches(plan, cases)])

    complete, blanked = make_patches(0.0), make_patches(0.9999)
    kept = blanked.any((1, 2, 3), keepdims=True)
    assert len(complete) == 12
    np.testing.assert_allclose(blanked, complete * kept, atol=1e-5)
    assert {*kept.sum((1, 2, 3, 4))[complete.any((1, 2, 3, 4))]} == {3}


def test_a_runs_page_follows_its_log(slice_run, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MIN_REFRESH_SECONDS", 0.01)
    run = open_run(shutil.copytree(slice_run, tmp_path / "<arm>/seed0-fold1"))
    log, page = run.directory / "metrics.jsonl", run.directory / "report.html"
    lines = log.read_text().splitlines(keepends=True)
    with report.keep_report_current(run):
        for steps in (3, 7):
            log.write_text("".join(lines[:steps]) + lines[steps][:20])
            deadline = time.monotonic() + 120
            while f"Training, at step {steps} of 80" not in page.read_text("utf-8"):
                assert time.monotonic() < deadline
                time.sleep(0.01)
    assert "<title>Run &lt;arm&gt;/seed0-fold1</title>" in page.read_text("utf-8")
    assert "Stopped after step 7" in page.read_text("utf-8")
    assert get_display_name(run.directory / "evaluation") == "<arm>/seed0-fold1/evaluation"


def test_long_curves_are_averaged_and_new_names_get_charts():
    lines = [
        {"step": i, "phase": "main", "loss": i % 2 + 0.0, "own/x": 1.0} for i in range(1, 2001)
    ]
    loss, custom = encode_curves(lines)["charts"]
    assert loss["curves"][0]["points"] == [(step, 0.5) for step in range(2, 2001, 2)]
    assert (custom["title"], custom["curves"][0]["name"]) == ("Own", "x")


@pytest.mark.parametrize("affine", [LPS, np.eye(4), np.eye(4)[[2, 0, 1, 3]]])
def test_planes_are_shown_as_radiologists_view_them(affine):
    indices = np.moveaxis(np.indices((3, 4, 5)), 0, -1)
    right, anterior, superior = (
        Grid((3, 4, 5), affine).orient_array(indices @ row) for row in affine[:3, :3]
    )
    for axis, leftwards, upwards in [
        (0, right, anterior),
        (1, right, superior),
        (2, anterior, superior),
    ]:
        assert (np.diff(extract_slice(leftwards, axis, 1), axis=1) < 0).all()
        assert (np.diff(extract_slice(upwards, axis, 1), axis=0) < 0).all()


def test_a_runs_report_says_that_its_scores_are_from_phantoms(slice_run):
    page = (slice_run / "report.html").read_text("utf-8")
    assert "<td>generated phantom (1 of 1 cases)</td>" in page


def test_tensorboard_reads_the_events(slice_run):
    events = EventAccumulator(str(slice_run / "tensorboard")).Reload().Scalars("loss")
    assert [e.value for e in events] == pytest.approx(
        [line["loss"] for line in read_metrics(slice_run)]
    )


def test_log_lines_average_their_steps_and_a_stop_changes_none(
    slice_run, phantoms, tmp_path, monkeypatch
):
    add, added = MeanLosses.add, itertools.count(1)

    def add_and_stop_at_step_13(self, metrics):
        add(self, metrics)
        if next(added) == 13:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(MeanLosses, "add", add_and_stop_at_step_13)
    arguments = f"--data={phantoms}", f"--workdir={tmp_path}"
    for flags, status in [(["--pictures"], "Stopped after step 13"), ([], "Finished at step 80")]:
        code = command("train", *TINY_SLICES, "--config.train.log_every=10", *arguments, *flags)
        assert code == (75 if "Stopped" in status else 0)
        page = (tmp_path / "report.html").read_text("utf-8")
        assert status in page
        assert ("data:image" in page) == bool(flags)
    lines, step_records = read_metrics(tmp_path), read_metrics(slice_run)
    assert [line["step"] for line in lines[:4]] == [10, 13, 20, 30]
    for line, first in zip(lines, [0, 10, 10, 20], strict=False):
        steps = step_records[first : line["step"]]
        assert line["steps_averaged"] == len(steps)
        assert line["last_loss"] == pytest.approx(steps[-1]["loss"], rel=1e-3)
        assert line["learning_rate"] == pytest.approx(steps[-1]["learning_rate"])
        for name in (name for name in line if name.split("/")[0] == "loss"):
            assert line[name] == pytest.approx(np.mean([s[name] for s in steps]), rel=1e-3)
