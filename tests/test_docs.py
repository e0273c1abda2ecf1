"""Runs the manual's code as it is printed, and follows its links and keys."""

import re
import runpy
import shlex
import shutil

import pytest
from support import ROOT, SLICES, STORED_RUN, command, file_of, flags, voxels

from brats_jax.config.loading import get_shipped_directory, load_settings
from brats_jax.config.schema import dump_section
from brats_jax.config.studies import load_study
from brats_jax.runs.checkpoints import load_best
from brats_jax.runs.metrics import read_metrics

pytestmark = pytest.mark.slow


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)


def parse_commands(block):
    lines = block.replace("\\\n", "").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("brats-jax")]


@pytest.fixture(autouse=True)
def enter_directory_with_case(phantoms, tmp_path, monkeypatch):
    shutil.copytree(file_of(phantoms, 0, "seg").parent, tmp_path / "case")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BRATS_DATA", str(phantoms))


def test_guide_to_adding_a_loss(tmp_path):
    (tmp_path / "mine.py").write_text(read_code_blocks("losses.md", "python")[0])
    runpy.run_path("mine.py", run_name="__main__")
    (train,) = parse_commands(read_code_blocks("losses.md", "sh")[0])
    assert command(*train, *flags("fen_msffn", SLICES | {"train.steps": 20})[1:]) == 0
    first, *_, last = read_metrics(tmp_path / "run")
    assert last["loss"] == last["loss/main/squared_dice"] < 0.8 * first["loss"]
    assert last["gradient_norm/main/squared_dice"] > 0


def test_guide_to_learnt_parameters(tmp_path):
    (tmp_path / "found.py").write_text(read_code_blocks("losses.md", "python")[1])
    runpy.run_path("found.py", run_name="__main__")
    (train,) = parse_commands(read_code_blocks("losses.md", "sh")[1])
    train += flags("", SLICES | {"train.steps": 20, "train.checkpoint_every": 10})[1:]
    assert command(*train) == 0
    lines, weight = read_metrics(tmp_path / "run"), "learnt_weight/main/dice"
    assert (lines[0][weight], lines[0]["learnt/main/found/log_variance/0"]) == (1, 0)
    assert (
        lines[-1]["learnt/main/found/log_variance/0"] < -0.05
    )  # Since the recall loss is below 1.
    assert lines[-1][weight] > 1.05

    shutil.rmtree(tmp_path / "run/checkpoints/20")
    assert command(*train) == 0
    assert read_metrics(tmp_path / "run")[-1][weight] == lines[-1][weight]
    assert not any("learnt" in name for name in load_best(tmp_path / "run").arrays)


EXTENSIONS = ["vit.py", "net.py", "head.py", "signum.py", "noise.py"]


@pytest.mark.parametrize("name", EXTENSIONS)
def test_guide_to_extending(name, tmp_path):
    index = EXTENSIONS.index(name)
    source = read_code_blocks("extending.md", "python")[index]
    assert len(source.splitlines()) < 30
    (tmp_path / name).write_text(source)
    (train, config, *changes), *predictions = parse_commands(
        read_code_blocks("extending.md", "sh")[index]
    )
    small = SLICES | {"train.steps": 40, "optimizer.name": "muon", "optimizer.rate": 0.01}
    if name == "net.py":
        small = {key: value for key, value in small.items() if not key.startswith("model")}
    assert command(train, config, *flags("", small)[1:], *changes) == 0
    first, *_, last = read_metrics(tmp_path / "run")
    assert last["loss"] < 0.8 * first["loss"]
    for predict in predictions:
        assert command(*[word for word in predict if "--model" not in word]) == 2
        assert command(*predict) == 0
        assert voxels(tmp_path / "predictions/BraTS2021_phantom00.nii.gz").any()


def test_python_api(tmp_path):
    shutil.copytree(STORED_RUN, tmp_path / "runs/omnet-demo")
    names = {}
    exec(read_code_blocks("prediction.md", "python")[0], names)
    assert names["scores"]["dice"] > 0.9
    assert 3 < names["loss"] < 4  # Three absent classes, and some background missed.


TINY_CONFIG = """
from brats_jax.config import load_config

def get_config(preset):
    model = {"model.width": 2, "model.levels": 2, "model.fusing_width": 2}
    return load_config("fen_msffn:demo", model | {"data.patch": (1, 8, 8), "train.steps": 2})
"""


def test_api_page(phantoms, tmp_path):
    (tmp_path / "tiny.py").write_text(TINY_CONFIG)
    names = {"DATA": phantoms}
    for block in read_code_blocks("api.md", "python"):
        exec(block.replace("recommended:quick", "tiny.py"), names)
    assert names["state"].step == names["run"].metrics[-1]["step"] == 2
    assert names["metrics"]["loss"] == pytest.approx(names["run"].metrics[-1]["last_loss"], 1e-4)
    assert names["saliency"].any()
    assert names["logits"].shape == (*names["dataset"].validation[0].labels.shape, 4)


def test_example_study(tmp_path):
    (tmp_path / "my_study.py").write_text(read_code_blocks("studies.md", "python")[0])
    assert list(load_study("my_study.py:quick", "paper")[0].arms) == ["hl2", "focal"]


def test_every_link_target_exists():
    def read_prose(page):
        return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)

    links = [
        (page.parent / (file or page.name), anchor)
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
        for file, anchor in re.findall(
            r"]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", read_prose(page))
        )
    ]
    assert len(links) > 50
    for path, anchor in links:
        assert path.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.+)", read_prose(path).lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], path


def test_every_key_of_every_shipped_config_is_documented():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/configs.md").read_text("utf-8"), re.M)
    documented = set()
    for row in rows:  # After `train.steps`, a bare `patience` is of the same section.
        section = ""
        for key in re.findall(r"`(.+?)`", row):
            section = key.rpartition(".")[0] or section
            documented.add(f"{section}.{key.rpartition('.')[2]}".lstrip("."))
    for file in get_shipped_directory().glob("*.py"):
        config = dump_section(load_settings(file.stem))
        sections = [("tasks.NAME", task) for task in config.pop("tasks").values()]
        sections += [item for item in config.items() if item[0] != "seed"]
        assert {f"{name}.{key}" for name, keys in sections for key in keys} <= documented


def test_code_references_in_methods_exist():
    references = re.findall(r"`(\S+\.py)` `(\w+)`", (ROOT / "docs/methods.md").read_text("utf-8"))
    assert len(references) > 25
    for path, name in references:
        source = (ROOT / "brats_jax" / path).read_text("utf-8")
        assert re.search(rf"^(def |class )?{name}\b", source, re.M), (path, name)
