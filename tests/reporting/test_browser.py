"""Clicks through the pages in Chromium."""

import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from report_cases import NAME
from support import command

from brats_jax.reporting.curves import encode_curves
from brats_jax.reporting.pages import ReportSection, write_report
from brats_jax.reporting.score_grid import ScoreGrid
from brats_jax.runs.directory import open_run
from brats_jax.runs.metrics import read_metrics
from brats_jax.runtime.output_kinds import RUN
from brats_jax.train.report import write_run_report

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)
DISABLED_FEATURES = "gpu", "quic", "sync", "background-networking", "component-update"


@pytest.fixture(scope="module")
def browser():
    programs = map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])
    if not (program := next(filter(None, programs), None)):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in DISABLED_FEATURES)]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def open_report(browser):
    """Opens a directory's report. It may load nothing else, and nothing on it may fail."""
    page, errors, opened = (
        browser.new_page(viewport={"width": 1400, "height": 900}, has_touch=True),
        [],
        set(),
    )
    page.on("pageerror", errors.append)
    page.on("console", errors.append)
    page.on("dialog", lambda dialog: (errors.append(dialog), dialog.dismiss()))
    page.on("request", lambda r: r.url in opened or r.url.startswith("data:") or errors.append(r))

    def open_page(directory):
        opened.add(address := (directory / "report.html").as_uri())
        page.goto(address)
        return page

    yield open_page
    page.close()
    assert not errors


def locate_case_names(page):
    return page.locator(".sortable tbody td:first-child")


def point_at_dot(page, chart, index, series=0):
    """Moves the mouse to one of a chart's first dots, and returns its position."""
    dots = page.locator(".chart").nth(chart).locator(".dots:not([d=''])").nth(series)
    dots.scroll_into_view_if_needed()
    position = dots.evaluate(
        """(path, index) => {
          const [x, y] = path.getAttribute("d").split("M")[index + 1].split(/[ h]/);
          const point = new DOMPoint(+x, +y).matrixTransform(path.getScreenCTM());
          return [point.x, point.y];
        }""",
        index,
    )
    page.mouse.move(*position)
    return position


def test_an_evaluation_explains_its_worst_case(open_report, evaluations):
    page = open_report(evaluations / "a")
    stage, heading = page.locator(".stage"), page.locator(".viewer h3")
    expect(heading).to_have_text(NAME)
    expect(page.locator(".explanation")).to_contain_text(
        "WT has a Dice of 0.984 and a lesion-wise Dice of 0.071. 1 lesion found, with a Dice of "
        "1.000; 12 false (12 mm³ in all); 1 missed (64 mm³)"
    )
    expect(page.locator(".maps .ring.false")).to_have_count(3 * 12)
    assert page.locator(".maps .ring.false ellipse").first.bounding_box()["width"] > 10

    page.get_by_role("button", name="#2 false, 1 mm³", exact=True).click()
    expect(stage).to_contain_text("axial 8: 3 false and 0 missed voxels of WT")
    expect(stage.locator(".ring.marked")).to_have_count(1)
    page.keyboard.press("ArrowRight")
    expect(stage).not_to_contain_text("axial 8:")
    page.locator(".maps .ring.missed ellipse").first.click()
    expect(stage).to_contain_text("16 missed voxels")

    for label, expected in [("truth", "path.truth"), ("missed voxels", "path.missed")]:
        expect(stage.locator(expected)).to_be_visible()
        page.get_by_label(label, exact=True).uncheck()
        expect(stage.locator(expected)).to_be_hidden()
    expect(stage.locator("path.predicted")).to_be_visible()
    before = stage.screenshot()
    page.get_by_role("button", name="t1ce").click()
    assert stage.screenshot() != before
    page.get_by_role("button", name="ET", exact=True).click()
    expect(page.locator(".explanation")).to_contain_text("none false or missed")

    for column, order in [("ppv", ["c", "b", NAME]), ("ppv", [NAME, "b", "c"])]:
        page.locator(".sortable").get_by_role("button", name=column).click()
        expect(locate_case_names(page)).to_have_text(order)
    page.get_by_role("button", name="next").click()
    expect(heading).to_have_text("b")
    locate_case_names(page).last.click()
    expect(heading).to_have_text("c")
    page.get_by_label("Region", exact=True).select_option("WT")
    expect(page.locator(".sortable tbody tr").first.locator(".alarm")).to_have_text(["12", "1"])
    position = point_at_dot(page, 1, 0)
    expect(page.locator(".tooltip")).to_have_text(f"{NAME}\ndice 0.984, lesion_dice 0.071")
    page.mouse.click(*position)
    expect(heading).to_have_text(NAME)


def test_a_comparison_shows_a_case_side_by_side(open_report, evaluations, tmp_path):
    directories = evaluations / "a", evaluations / "b"
    assert command("compare", *directories, "--primary=lesion_dice:WT", f"--output={tmp_path}") == 0
    page = open_report(tmp_path)
    expect(page.locator("table").first).to_contain_text("lesion_dice")
    expect(page.locator(".intervals")).to_contain_text("b minus a+0.310")
    expect(page.locator(".viewer h3")).to_have_text(NAME)
    expect(page.locator(".pane h4")).to_have_text(["b", "a"])
    expect(page.locator(".explanation")).to_contain_text(["none false or missed", "12 false"])
    point_at_dot(page, 0, 0)
    expect(page.locator(".tooltip")).to_have_text(f"{NAME}\n+0.929: b 1.000, a 0.071")
    page.get_by_label("Method", exact=True).select_option("a")
    page.get_by_label("minus", exact=True).select_option("b")
    expect(page.locator(".sortable tbody td").nth(1)).to_have_text("-0.929")
    expect(page.locator(".pane h4")).to_have_text(["a", "b"])


def test_a_single_arm_gets_its_cases(open_report, evaluations, tmp_path):
    shutil.copytree(evaluations / "a", tmp_path / "arm/evaluation")
    shutil.copytree(evaluations / "noisy", tmp_path / "arm/noisy")
    (tmp_path / "arm/done.json").write_text('"done"')
    cells = {"<b>arm": [{"arm": "done"}]}
    (tmp_path / "study.json").write_text(json.dumps({"cells": cells, "published": {}}))
    assert command("compare", tmp_path, f"--output={tmp_path}/out", "--pictures=2") == 0
    page = open_report(tmp_path / "out")
    expect(page.locator("h1")).to_have_text("Comparison of 1 method: <b>arm")
    locate_case_names(page).filter(has_text=NAME).click()
    expect(page.locator(".explanation")).to_contain_text("12 false")
    locate_case_names(page).last.click()
    expect(page.locator(".viewer")).to_contain_text("run the command again with --show=")


def test_a_long_table_scrolls_and_searches(open_report, tmp_path):
    rows = [{"case": f"c{i}", "region": "WT", "dice": i / 400, "caveats": []} for i in range(400)]
    data = ScoreGrid.from_rows(rows, ["dice"]).encode_grid() | {"pictures": []}
    write_report(tmp_path, "Long", [ReportSection("Cases", widget=("cases", data))], RUN)
    page = open_report(tmp_path)
    for expected in (300, 400):
        locate_case_names(page).last.scroll_into_view_if_needed()
        expect(locate_case_names(page)).to_have_count(expected)
    page.get_by_label("Find a case").fill("C399")
    expect(locate_case_names(page)).to_have_text(["c399"])


def test_a_runs_curves_have_tooltips(open_report, slice_run):
    page = open_report(slice_run)
    expect(page.locator("body")).to_contain_text("Finished at step 80 of 80")
    point_at_dot(page, 1, 0)
    score = read_metrics(slice_run)[39]["validation/dice"]
    expect(page.locator(".tooltip")).to_have_text(f"dice {score:.4g}\nstep 40")
    paths = page.locator(".chart").first.locator(".curve")
    count = paths.count()
    page.get_by_label("loss", exact=True).uncheck()
    expect(paths).to_have_count(count - 1)
    expect(locate_case_names(page)).to_contain_text(["phantom"])


def test_a_sort_column_survives_a_change_of_metric(open_report, evaluations, tmp_path):
    assert command("compare", evaluations / "a", evaluations / "b", f"--output={tmp_path}") == 0
    page = open_report(tmp_path)
    expect(page.locator(".intervals")).to_contain_text("1 of 3 patients")
    expect(page.locator("figcaption").first).to_have_text("b is better in 1 case, and a in 0")
    page.locator(".sortable").get_by_role("button", name="false: a").click()
    page.get_by_label("Metric", exact=True).select_option("lesion_fp")
    expect(page.locator("th[aria-sort]")).to_have_text("false: a")
    expect(page.locator(".sortable tbody td").nth(1)).to_have_text("-12")
    page.get_by_label("Metric", exact=True).select_option("dice")
    page.locator(".sortable").get_by_role("button", name="dice: a").click()
    page.get_by_label("Metric", exact=True).select_option("lesion_fn")
    expect(page.locator("th[aria-sort]")).to_have_text("its size")


def test_a_dot_selects_its_region_and_a_reload_keeps_the_view(open_report, evaluations):
    page = open_report(evaluations / "a")
    page.mouse.click(*point_at_dot(page, 0, 0, series=3))
    expect(page.locator(".explanation")).to_contain_text("ET has a Dice")
    page.get_by_label("Plot", exact=True).select_option("hd95")
    page.locator(".sortable").get_by_role("button", name="case", exact=True).click()
    page.get_by_role("button", name="next").focus()
    for name in "bc":
        page.keyboard.press("Enter")
        expect(page.locator(".viewer h3")).to_have_text(name)
    page.get_by_role("button", name="TC", exact=True).click()
    page.get_by_role("button", name="flair").click()
    expect(page.get_by_role("button", name="flair")).to_be_focused()
    page.locator(".strip button").last.click()

    def get_view():
        selectors = "figcaption, th[aria-sort], .viewer h3, .viewer [aria-pressed=true]"
        return page.locator(selectors).all_inner_texts()

    expected = get_view()
    page.reload()
    assert get_view() == expected


def test_a_tap_shows_the_slice_and_the_values_on_a_phone(open_report, evaluations, tmp_path):
    page = open_report(evaluations / "a")
    page.set_viewport_size({"width": 390, "height": 600})
    page.get_by_role("button", name="#2 false, 1 mm³", exact=True).tap()
    expect(page.locator(".stage svg").first).to_be_in_viewport(ratio=0.9)

    data = encode_curves([{"step": step, "phase": "main", "loss": 1 / step} for step in (1, 2)])
    write_report(tmp_path, "Run", [ReportSection("Training", widget=("curves", data))], RUN)
    page = open_report(tmp_path)
    position = point_at_dot(page, 0, 1)
    page.mouse.move(0, 0)
    page.touchscreen.tap(*position)
    expect(page.locator(".tooltip")).to_have_text("loss 0.5\nstep 2")
    expect(page.locator(".tooltip")).to_be_visible()


def test_a_study_of_three_arms_and_seeds_compares_any_two_on_every_case(open_report, seeded_study):
    page = open_report(seeded_study / "comparison")
    dice = np.load(seeded_study / "dice.npy").mean(axis=(1, 3))  # By arm and case.
    expect(page.locator("h1")).to_have_text("Comparison of 3 methods")
    expect(page.locator(".intervals tr")).to_have_count(3)
    expect(page.locator(".intervals .significant")).to_contain_text(
        ["160 of 160 patients, 3 of 3 seeds"]
    )
    page.get_by_label("Differences in").select_option("ece")
    expect(page.locator(".intervals")).to_contain_text("better minus base-0.00100")
    expect(page.locator("details", has_text="as a table").locator("table")).to_be_hidden()

    page.get_by_label("Method", exact=True).select_option("_same$x$&")
    page.get_by_label("minus", exact=True).select_option("better")
    expect(page.locator("figcaption").first).to_have_text(
        "_same$x$& is better in 0 cases, and better in 160"
    )
    expect(locate_case_names(page)).to_have_count(150)
    locate_case_names(page).last.scroll_into_view_if_needed()
    order = np.argsort(dice[2] - dice[1])
    expect(locate_case_names(page)).to_have_text([f"c{index:03}" for index in order])
    page.reload()
    expected = f"{(dice[2] - dice[1]).min():.3f}"
    expect(page.locator(".sortable tbody td").nth(1)).to_have_text(expected)


def test_a_chart_of_lesion_sizes_names_its_points(open_report, evaluations, seeded_study):
    page = open_report(evaluations / "a")
    point_at_dot(page, 2, 1)
    expect(page.locator(".tooltip")).to_contain_text("1k to 10k\nRecall 1 (0.2924 to 1)")
    page = open_report(seeded_study / "comparison")
    for heading, chart_count in [("Reliability", 3), ("Thresholds", 3), ("Risk against", 4)]:
        section = page.locator("details", has=page.get_by_role("heading", name=heading))
        expect(section.locator(".curve")).to_have_count(3 * chart_count)


def test_a_run_in_progress_reloads_until_a_curve_is_hidden(open_report, slice_run, tmp_path):
    run = open_run(shutil.copytree(slice_run, tmp_path / "run"))
    lines = (run.directory / "metrics.jsonl").read_text().splitlines(keepends=True)

    def write_progress(step):
        """The last line is cut, as it is while it is being written."""
        (run.directory / "metrics.jsonl").write_text("".join(lines[:step]) + lines[step][:20])
        write_run_report(run, is_running=True)

    write_progress(0)
    page = open_report(run.directory)
    page.clock.install()
    page.reload()
    expect(page.locator("body")).to_contain_text("Training, at step 0 of 80")
    write_progress(5)
    page.clock.fast_forward(31_000)
    expect(page.locator("body")).to_contain_text("Training, at step 5 of 80")
    page.get_by_label("loss", exact=True).uncheck()
    write_progress(9)
    page.clock.fast_forward(31_000)
    expect(page.get_by_label("loss", exact=True)).not_to_be_checked()
    expect(page.locator("body")).to_contain_text("Training, at step 5 of 80")
