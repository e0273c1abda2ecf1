"""The cache directory, atomic writes, and JSON and CSV files."""

import contextlib
import csv
import errno
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from brats_jax.errors import UserError

MAX_JSON_DEPTH = 64
_LATIN_1 = {0xDC00 + byte: byte for byte in range(128, 256)}  # Undoes surrogateescape.
_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{8}-(.+)", re.DOTALL)


class WriteError(UserError):
    """A file could not be written. Unlike an error in one case, it ends the command."""


def get_url_scheme(location: object) -> str | None:
    """Returns the URL scheme of `location`, even if `Path` dropped a slash. None if it is local."""
    match = re.match(r"\s*([a-z][a-z0-9+.-]+):/", str(location), re.IGNORECASE)
    return match and match[1].lower()


def refuse_url(location: object, parameter_name: str) -> None:
    """Raises `UserError` if `location` is a URL, which would be taken for a relative path."""
    if schema := get_url_scheme(location):
        raise UserError(
            f"{parameter_name} cannot be a URL ({schema}://). Name a local or mounted path. "
            "Only a run may be in a gs:// bucket: train's --workdir, and any --run. "
            "--run also takes hf://OWNER/REPO/FILE.zip."
        )


def get_cache_directory() -> Path:
    """Returns the directory of cached cases, phantoms and compiled code. It can be deleted."""
    default = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache") / "brats-jax"
    directory = Path(os.getenv("BRATS_CACHE") or default)
    refuse_url(directory, "BRATS_CACHE")
    return directory.expanduser().resolve()


def decode_filename(text: str) -> str:
    """Returns `text` with file-name bytes that are not UTF-8 decoded as Latin-1, as in old zips."""
    return text.translate(_LATIN_1)


def make_temporary_path(path: Path) -> Path:
    """Returns a unique hidden path beside `path`, with the same suffix."""
    return path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")


def remove_temporary_files(directory: Path, names: Container[str]) -> None:
    """Deletes what killed processes left in `directory` while writing the files `names`."""
    for path in directory.glob(".????????-*"):
        if (match := _TEMPORARY_NAME.fullmatch(path.name)) and match[1] in names:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which is renamed to `path` on success.

    Calls may nest: a `path` that is itself temporary is yielded unchanged.
    """
    if _TEMPORARY_NAME.fullmatch(path.name):
        yield path
        return
    temporary_path = make_temporary_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.filename and not temporary_path.is_relative_to(os.fsdecode(error.filename)):
            raise  # The error is about a file that was being read.
        cause = _describe_write_error(error, temporary_path)
        raise WriteError(f"Could not write {path}: {cause}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def _describe_write_error(error: OSError, temporary_path: Path) -> str:
    if error.errno is None:
        # NumPy and SimpleITK drop errno, so another write recovers it.
        try:
            with temporary_path.open("ab") as file:
                file.write(bytes(2**20))
        except OSError as repeated_error:
            error = repeated_error
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    fix = "Free some space there, or use another disk." if is_full else "Use another directory."
    return f"{error.strerror or error}. {fix}"


def write_text(path: Path, text: str) -> None:
    """Writes `text` to `path` atomically, as UTF-8."""
    write_bytes(path, decode_filename(text).encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Writes `content` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, value: object) -> None:
    """Writes `value` to `path` atomically. File names that are not UTF-8 are escaped losslessly."""
    text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    write_bytes(path, text.encode(errors="backslashreplace"))


def read_json(path: Path) -> Any:
    """Returns the value in the JSON file `path`. Raises `UserError` if it cannot be parsed."""
    return parse_json(path.read_bytes(), str(path))


def parse_json(content: bytes, source: str) -> Any:
    """Returns the JSON value in `content`. Error messages name it as `source`."""
    too_deep = f"{source} is nested more than {MAX_JSON_DEPTH} levels deep. Restore the file."
    try:
        value = json.loads(content)
    except RecursionError as error:
        raise UserError(too_deep) from error
    except ValueError as error:
        raise UserError(f"{source} is not valid JSON: {error}.") from error
    # The parser accepts depths at which recursive Python code, such as repr, then overflows.
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [
            x for item in containers for x in (item.values() if isinstance(item, dict) else item)
        ]
    if containers:
        raise UserError(too_deep)
    return value


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Writes `rows` to `path` atomically, with floats to six decimals.

    Text that a spreadsheet would evaluate as a formula gets a leading apostrophe.
    """

    def format_cell(value: object) -> object:
        if isinstance(value, str):
            is_formula = value.startswith(("=", "+", "-", "@", "\t", "\r"))
            return decode_filename(f"'{value}" if is_formula else value)
        return f"{value:.6f}" if isinstance(value, float) else value

    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(format_cell, columns))
        writer.writerows([format_cell(row.get(column, "")) for column in columns] for row in rows)


def get_short_names(paths: Sequence[Path]) -> list[str]:
    """Returns the shortest path suffixes that distinguish `paths`. Duplicates get numbers."""
    parts = [path.resolve().parts for path in paths]
    length = next(n for n in itertools.count(1) if len({p[-n:] for p in parts}) == len({*parts}))
    names = [decode_filename("/".join(p[-length:])) for p in parts]
    return [f"{n} ({i})" if names.count(n) > 1 else n for i, n in enumerate(names, start=1)]
