"""Each command's `OutputKind`, and the formats in which release 0.1.0 wrote its outputs.

That release kept no manifest, so its files are recognised by content. The patterns are frozen: a
new output file needs none. `predict/output_kinds.py` has the kinds that hold volumes.
"""

import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

from brats_jax.errors import UserError
from brats_jax.runtime.output_directory import OutputKind, hash_file
from brats_jax.runtime.storage import read_json

_MAX_TEXT_BYTES = 2**28
# `write_csv` ends lines in CRLF and writes six decimals, which a spreadsheet does not preserve.
NUMERIC_ROWS = rb"(?:(?=[^\r\n]*,-?\d+\.\d{6}[,\r])[^\r\n]*\r\n)*+"
_EXPORT_ENTRY = r"model\.json|card\.md|weights/\d+/.+\.npy|stablehlo/\d+\.bin"
_ZIP_EPOCH = (1980, 1, 1, 0, 0, 0)


def matches_pattern(path: Path, pattern: bytes) -> bool:
    """Returns whether `path` is a file whose whole content matches the regular expression."""
    if not path.is_file() or path.stat().st_size > _MAX_TEXT_BYTES:
        return False
    return bool(re.fullmatch(pattern, path.read_bytes(), re.DOTALL))


def _make_matcher(patterns: Mapping[str, bytes]) -> Callable[[Path], bool]:
    return lambda path: path.name in patterns and matches_pattern(path, patterns[path.name])


def _make_report_pattern(title: bytes) -> bytes:
    return rb"<!DOCTYPE html>.{0,500}<title>%b.*</html>\s*" % title


def _make_table_patterns(name: str, first_column: bytes) -> dict[str, bytes]:
    return {
        f"{name}.csv": rb"%b,[^\r\n]*\r\n%b" % (first_column, NUMERIC_ROWS),
        f"{name}.md": rb"\| %b \|[^\n]*\n(?:\|[^\n]*\|\n)++" % first_column,
        f"{name}.tex": rb"\\begin\{tabular\}\{l+\}\n\\hline\n%b & .*\\end\{tabular\}\n"
        % first_column,
    }


def list_zip_entries(path: Path) -> list[zipfile.ZipInfo]:
    """Returns the entries of an uncompressed zip file. Other tools compress what they add."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            is_plain = not archive.comment and not any(entry.compress_type for entry in entries)
            return entries if is_plain else []
    except zipfile.BadZipFile, IsADirectoryError, NotImplementedError, ValueError:
        return []


def _is_export(path: Path) -> bool:
    entries = list_zip_entries(path)
    return [entry.filename for entry in entries[:2]] == ["model.json", "card.md"] and all(
        re.fullmatch(_EXPORT_ENTRY, entry.filename) and entry.date_time == _ZIP_EPOCH
        for entry in entries
    )


def _is_prepared_output(path: Path) -> bool:
    """A case directory has its own list of digests, in `prepared.json`."""
    if not path.is_dir():
        return matches_pattern(path, _make_report_pattern(b"Prepared scans<"))
    files = [file for file in path.iterdir() if file.name != ".DS_Store"]
    try:
        digests = read_json(path / "prepared.json")["files"] if files else {}
        return all(
            file.name == "prepared.json" or hash_file(file)[:16] == digests[file.name]
            for file in files
        )
    except UserError, OSError, LookupError, TypeError:
        return False


def _is_run_output(path: Path) -> bool:
    """A run's state belongs to the run that the `config.json` beside it describes."""
    if path.name == "report.html":
        return matches_pattern(path, _make_report_pattern(b"Run "))
    return matches_pattern(path.with_name("config.json"), rb'(?=.*"run"\s*:).*"data_fingerprint".*')


COMPARISON = OutputKind(
    "compare",
    "--output",
    _make_matcher(
        {"report.html": _make_report_pattern(b"Comparison of ")}
        | _make_table_patterns("means", b"method")
        | _make_table_patterns("differences", b"method")
    ),
)
CROSS_VALIDATION = OutputKind(
    "crossval",
    "--workdir",
    _make_matcher(
        {"crossval.json": rb'\{\n  "folds": \d+,\n  "specks": .*\}\n'}
        | _make_table_patterns("folds", b"fold")
    ),
)
EVALUATION = OutputKind(
    "evaluate",
    "--output",
    _make_matcher(
        {
            "cases.csv": rb"case,region,dice,[a-z0-9_,]*\r\n" + NUMERIC_ROWS,
            "summary.json": rb'\{\n  "cases": \d+,\n  "mean_dice": .*\}\n',
            "report.html": _make_report_pattern(b"Evaluation "),
        }
    ),
)
EXPORT = OutputKind("export", "--output", _is_export)
PREPARATION = OutputKind("prepare", "--output", _is_prepared_output)
PREPARATION_KEY = OutputKind(
    "prepare --key", "--key", lambda path: matches_pattern(path, rb"case,folder,file\r\n.*")
)
RUN = OutputKind("train", "--workdir", _is_run_output)
STUDY = OutputKind(
    "study",
    "--workdir",
    _make_matcher({"study.json": rb'\{\n  "cells": .*\}\n', "done.json": rb'"[0-9a-f]{16}"\n'}),
)
