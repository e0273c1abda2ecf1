"""Runs the commands of docs/own_data.md on phantoms."""

import re
import shlex
import shutil

import nibabel as nib
import numpy as np
import pytest
from support import LPS, ROOT, command, flags, read_csv, save, voxels

from brats_jax.data.phantoms import make_phantom
from brats_jax.runs.directory import open_run
from brats_jax.runs.exports import read_export

pytestmark = pytest.mark.slow

THICK = LPS * [2, 2, 6, 1]
TINY = {
    "model.width": 4,
    "model.widest": 4,
    "data.pool": 0,
    "augment.warp_share": 0.0,
    "augment.paste": 0.0,
    "augment.extra": {},
    "optimizer.name": "adam",
    "train.steps": 20,
    "predict.flips": (),
}


def test_thick_partly_labelled_data_goes_through_every_command(tmp_path, monkeypatch):
    page = (ROOT / "docs/own_data.md").read_text("utf-8")
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.S)[::-1])
    for seed in range(5):
        image, labels = make_phantom(seed, (20, 20, 10))
        labels[..., 1::2] = 4
        save(tmp_path / f"thick/labelsTr/p{seed}.nii.gz", labels, THICK)
        for index, channel in enumerate([2, 0]):
            path = tmp_path / f"thick/imagesTr/p{seed}_{index:04d}.nii.gz"
            save(path, image[..., channel], THICK)
    (tmp_path / "thick/dataset.json").write_text(blocks["json"])
    shutil.copytree(tmp_path / "thick/imagesTr", tmp_path / "new")
    monkeypatch.chdir(tmp_path)
    for line in blocks["sh"].splitlines():
        _, name, *arguments = shlex.split(line)
        overrides = flags("", TINY)[1:] if name in ("plan", "train") else []
        assert command(name, *arguments, *overrides) == 0, line

    assert open_run("run").settings.data.spacing == (6, 2, 2)
    (member,) = read_export(tmp_path / "model.zip", "model")
    assert (member.release.channel_order, member.release.numbers) == (
        ("t1ce", "flair"),
        (0, 1, 2, 3),
    )
    (case_id,) = {row["case"] for row in read_csv(tmp_path / "scores/cases.csv")}
    path = tmp_path / f"predictions/{case_id}.nii.gz"
    np.testing.assert_array_equal(nib.load(path).affine, THICK)
    assert voxels(path).any()
    np.testing.assert_array_equal(voxels(path), voxels(tmp_path / "scores/predictions" / path.name))
