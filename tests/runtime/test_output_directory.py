"""The manifest that decides whether an output may be replaced."""

import dataclasses
import os
import subprocess
import sys

import pytest
from support import ROOT

from brats_jax.errors import UserError
from brats_jax.runtime import output_kinds
from brats_jax.runtime.output_directory import MANIFEST_PREFIX, OutputKind
from brats_jax.runtime.storage import write_text

KIND = OutputKind("score", "--output", matches_format=lambda path: False)


def write_output(path, text, kind=KIND):
    with kind.write_file(path) as temporary_path:
        write_text(temporary_path, text)


def test_own_output_is_replaced_even_after_the_directory_moves(tmp_path):
    write_output(tmp_path / "a/Jane Doe.txt", "first")
    path = (tmp_path / "a").rename(tmp_path / "b") / "Jane Doe.txt"
    write_output(path, "second")
    assert path.read_text() == "second"
    KIND.clear_paths([path])
    (manifest,) = path.parent.iterdir()
    assert "Jane" not in manifest.read_text()


@pytest.mark.parametrize("origin", ["user", "edit", "other command", "symlink", "directory"])
def test_anything_else_is_refused_and_nothing_changes(origin, tmp_path):
    path, sibling = tmp_path / "scores.txt", tmp_path / "sibling.txt"
    write_output(sibling, "1234")
    match origin:
        case "user":
            path.write_text("1234")
        case "edit":
            write_output(path, "1234")
            stat = path.stat()
            path.write_text("1235")
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        case "other command":
            write_output(path, "1234", dataclasses.replace(KIND, command="other"))
        case "symlink":
            path.symlink_to(tmp_path / "absent")
        case "directory":
            path.mkdir()
    inodes = {entry: entry.lstat().st_ino for entry in tmp_path.iterdir()}
    with pytest.raises(UserError, match=r"scores\.txt .* Move it, or change --output"):
        KIND.clear_paths([sibling, path])
    with pytest.raises(UserError, match="would be replaced"):
        write_output(path, "new")
    assert {entry: entry.lstat().st_ino for entry in tmp_path.iterdir()} == inodes


def test_own_output_is_refused_if_it_is_an_input(tmp_path):
    write_output(path := tmp_path / "labels.txt", "1")
    with pytest.raises(UserError, match="is an input"):
        KIND.claim_paths([path], inputs=[tmp_path / "absent/../labels.txt"])


def test_edited_stale_file_is_refused(tmp_path):
    kind, path = dataclasses.replace(KIND, keeps_stale=True), tmp_path / "a.txt"
    write_output(path, "first", kind)
    for _ in range(2):
        kind.clear_paths([path])
    assert (tmp_path / "a.txt.stale").read_text() == "first"
    (tmp_path / "a.txt.stale").write_text("edited")
    with pytest.raises(UserError, match="has changed"):
        kind.clear_paths([path])


def test_truncated_manifest_line_loses_no_other_record(tmp_path):
    write_output(tmp_path / "a.txt", "a")
    (manifest,) = tmp_path.glob(f"{MANIFEST_PREFIX}*")
    manifest.write_text(manifest.read_text() + "0123abc")
    write_output(tmp_path / "b.txt", "b")
    KIND.clear_paths([tmp_path / "a.txt", tmp_path / "b.txt"])
    assert list(tmp_path.iterdir()) == [manifest]


def test_rerun_removes_the_temporary_files_of_a_killed_process(tmp_path):
    script = f"""
import os, pathlib
from brats_jax.runtime.output_directory import create_scratch_directory
from brats_jax.runtime.output_kinds import EXPORT
path = pathlib.Path({str(tmp_path / "model.zip")!r})
with create_scratch_directory(path), EXPORT.write_file(path) as temporary_path:
    temporary_path.write_text("partial")
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
    (unrelated := tmp_path / ".20240101-notes.txt").write_text("notes")
    assert len(list(tmp_path.iterdir())) == 3
    output_kinds.EXPORT.claim_paths([tmp_path / "model.zip"])
    assert list(tmp_path.iterdir()) == [unrelated]


def test_unwritable_directory_is_reported_with_its_flag(tmp_path):
    (tmp_path / "file").write_text("text")
    with pytest.raises(
        UserError, match=r"Could not write in .*file: Not a directory. Change --out"
    ):
        KIND.claim_paths([tmp_path / "file/sub/a.txt"])


@pytest.mark.parametrize(
    ("content", "is_output"),
    [
        (b"case,region,dice,hd95\r\na,WT,0.500000,2.000000\r\n", True),
        (b"case,region,dice,hd95\r\na,WT,0.5,2\r\n", False),
        (b"case,region,dice,hd95\r\na,WT,0.500000,2.000000\r\nchecked by me\r\n", False),
        (b"case,flair\r\na,a.nii.gz\r\n", False),
    ],
    ids=["unmodified", "saved by a spreadsheet", "appended to", "table of cases"],
)
def test_scores_without_a_manifest_are_recognised_by_format(content, is_output, tmp_path):
    (tmp_path / "cases.csv").write_bytes(content)
    assert output_kinds.EVALUATION.matches_format(tmp_path / "cases.csv") == is_output
