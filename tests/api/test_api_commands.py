"""The high-level API against the commands, the notebooks, and the generated reference."""

import runpy
import shutil

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT, SLICES, STORED_RUN, command, read_csv

from brats_jax import api
from brats_jax.runs.metrics import read_metrics

NOTEBOOKS = sorted((ROOT / "docs" / "notebooks").glob("*.ipynb"))


def test_train_recognises_the_run_of_the_command(slice_run, phantoms, tmp_path):
    workdir = shutil.copytree(slice_run, tmp_path / "run")
    result = api.train("fen_msffn:demo", phantoms, workdir=workdir, overrides=SLICES)
    assert result.metrics == read_metrics(slice_run)
    (best,) = (line for line in result.metrics if line["step"] == result.best_step)
    assert result.dice["WT"] == best["validation/dice/WT"]
    assert f"<td>{best['validation/dice']:.3f}</td>" in result._repr_html_()
    with pytest.raises(api.UserError, match="seed was 0, and is now 1"):
        api.train(result, phantoms, workdir=workdir, overrides={"seed": 1})


@pytest.mark.slow
def test_evaluate_gives_the_scores_of_the_command(phantoms, tmp_path):
    case = min(path for path in phantoms.iterdir() if path.is_dir())
    flags = f"--run={STORED_RUN}", f"--data={case}", f"--output={tmp_path}", "--pictures=0"
    assert command("evaluate", *flags) == 0
    expected = [float(row["dice"]) for row in read_csv(tmp_path / "cases.csv")]
    result = api.evaluate(STORED_RUN, case)
    assert [row["dice"] for row in result.cases.records] == pytest.approx(expected, abs=1e-6)
    assert "<table>" in result._repr_html_()


def test_commands_refuse_wrong_arguments(phantoms, tmp_path):
    with pytest.raises(api.UserError, match="needs data"):
        api.train("unet2d", val_data=phantoms)
    with pytest.raises(api.UserError, match="minutes must be above 0"):
        api.train("unet2d", phantoms, minutes=-1)
    with pytest.raises(api.UserError, match="Did you mean 'h100'"):
        api.plan("unet2d", device="h1000")
    with pytest.raises(api.UserError, match=r"must name a \.zip file"):
        api.convert(tmp_path, tmp_path / "model.tar")
    with pytest.raises(api.UserError, match=r"train\.stepz"):
        api.finetune(STORED_RUN, phantoms, tmp_path / "run", overrides={"train": {"stepz": 1}})


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_on_phantoms(path, phantoms, tmp_path, monkeypatch):
    """It runs as it is, but with a narrower network and fewer steps."""
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    small = {"train.steps": 60, "model.width": 8, "model.levels": 2, "data.patch": (16, 16, 16)}
    small |= {"predict.tile": (24, 40, 32), "optimizer.name": "adam"}
    notebook.cells[1].source += f"\nOVERRIDES = {small}"
    check = "assert scores.summary.regions['WT']['dice']['mean'] > 0.8, scores"
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    monkeypatch.setenv("BRATS_DATA", str(phantoms))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.delenv("XLA_FLAGS")
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    formats = {
        key for c in notebook.cells for o in c.get("outputs", ()) for key in o.get("data", ())
    }
    assert {"text/html", "image/png"} <= formats


def test_reference_is_current_and_complete():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_api.py"))
    page = generator["PAGE"].read_text("utf-8")
    assert page == generator["format_page"](), "Run: python docs/generate_api.py"
    assert [name for name in api.__all__ if f"`{name}`" not in page] == []
