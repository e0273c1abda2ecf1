"""Decides whether an output path may be replaced, for every command.

Each directory that receives outputs has an append-only manifest, with one line per written file:
a digest of the output kind and the file name, and a digest of the content. A file may be replaced
only if its current content is recorded. The manifest holds no file name, as a case id can be a
patient's name.
"""

import contextlib
import dataclasses
import hashlib
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from brats_jax.errors import UserError
from brats_jax.runtime import storage

MANIFEST_PREFIX = ".brats-jax-manifest-"  # Then the user id, as a directory may be shared.
STALE_SUFFIX = ".stale"
_MANIFEST_LINE = re.compile(rb"([0-9a-f]{32}) ([0-9a-f]{64})\r?\n")


@dataclasses.dataclass(frozen=True)
class OutputKind:
    """The files that one command writes. A command never replaces those of another kind.

    Attributes:
      command: The command's name. It is stored in manifests, so it must not change.
      flag: The flag that chooses the path, for error messages.
      matches_format: Returns whether a path that the manifest does not list is nevertheless an
        unmodified output of this kind: from release 0.1.0, or copied without its manifest.
      keeps_stale: Whether `clear_paths` renames a file to `NAME.stale` instead of deleting it.
      creates_manifest: Whether a directory without a manifest gets one.
    """

    command: str
    flag: str
    matches_format: Callable[[Path], bool]
    keeps_stale: bool = False
    creates_manifest: bool = True

    def claim_paths(self, paths: Iterable[Path], *, inputs: Iterable[Path] = ()) -> None:
        """Checks that `paths` may be written, and deletes their temporary files from killed runs.

        Raises:
          UserError: If a path is one of `inputs`, is in an unwritable directory, or holds anything
            but an unmodified output of this kind. Nothing has changed then.
        """
        protected = {_normalize_path(path) for path in inputs}
        by_directory = defaultdict(list)
        for path in paths:
            if _normalize_path(path) in protected:
                raise UserError(f"{path} is an input, and would be replaced. Change {self.flag}.")
            by_directory[path.parent].append(path)
        for directory, group in by_directory.items():
            self._require_writable(directory)
            manifest = _read_manifest(directory)
            for path in group:
                self._require_replaceable(path, path.name, manifest)
                if self.keeps_stale:
                    self._require_replaceable(get_stale_path(path), path.name, manifest)
        for directory, group in by_directory.items():
            storage.remove_temporary_files(directory, {path.name for path in group})

    def clear_paths(self, paths: Iterable[Path], *, inputs: Iterable[Path] = ()) -> None:
        """Calls `claim_paths`, then removes the files, so that a failure leaves no old result."""
        paths = list(paths)
        self.claim_paths(paths, inputs=inputs)
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                if self.keeps_stale:
                    path.replace(get_stale_path(path))
                else:
                    path.unlink()

    @contextlib.contextmanager
    def write_file(self, path: Path) -> Iterator[Path]:
        """Yields a temporary path to write to, which is then recorded and renamed to `path`."""
        with storage.write_atomically(path) as temporary_path:
            yield temporary_path
            if os.path.lexists(path):
                self._require_replaceable(path, path.name, _read_manifest(path.parent))
            manifest_path = path.with_name(f"{MANIFEST_PREFIX}{os.getuid()}")
            if self.creates_manifest or manifest_path.exists():
                # Recorded before the rename, so that a kill cannot leave an unrecorded output.
                line = f"{self._hash_name(path.name)} {hash_file(temporary_path)}\n"
                with manifest_path.open("a", encoding="ascii") as manifest:
                    manifest.write(line)
        if self.keeps_stale:
            get_stale_path(path).unlink(missing_ok=True)

    def _hash_name(self, name: str) -> str:
        return hashlib.sha256(os.fsencode(f"{self.command}/{name}")).hexdigest()[:32]

    def _require_replaceable(self, path: Path, name: str, manifest: Mapping[str, set[str]]) -> None:
        digests = manifest.get(self._hash_name(name))
        is_file = path.is_file()
        # Another process of the same job can remove the file at any time.
        with contextlib.suppress(FileNotFoundError):
            if path.is_symlink():
                reason = "is a symbolic link"
            elif not path.exists() or (is_file and path.stat().st_size == 0):
                return  # An empty file, as from mktemp, has nothing to lose.
            elif is_file and digests:
                if hash_file(path) in digests:
                    return
                reason = f"has changed since {self.command} wrote it"
            elif (is_file or path.is_dir()) and self.matches_format(path):
                return
            else:
                reason = f"is not an unmodified output of {self.command}"
            raise UserError(
                f"{path} {reason}, and would be replaced. Move it, or change {self.flag}."
            )

    def _require_writable(self, directory: Path) -> None:
        directory = directory.absolute()
        existing = next(path for path in [directory, *directory.parents] if os.path.lexists(path))
        try:
            tempfile.TemporaryFile(dir=existing, prefix=".").close()
        except OSError as error:
            raise storage.WriteError(
                f"Could not write in {existing}: {error.strerror}. Change {self.flag}, or make "
                "that a writable directory with free space."
            ) from error


def get_stale_path(path: Path) -> Path:
    """Returns the name under which an earlier version of `path` is kept until it is replaced."""
    return path.with_name(path.name + STALE_SUFFIX)


def hash_file(path: Path) -> str:
    """Returns the hexadecimal SHA-256 digest of the content of `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def create_scratch_directory(output_path: Path) -> Iterator[Path]:
    """Yields a temporary directory beside `output_path`. After a kill, `claim_paths` deletes it."""
    directory = storage.make_temporary_path(output_path)
    directory.mkdir(parents=True)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _normalize_path(path: Path) -> str:
    return os.path.realpath(path).lower()  # The file system may ignore case.


def _read_manifest(directory: Path) -> dict[str, set[str]]:
    """Returns the content digests of each name digest. A truncated line is skipped."""
    digests = defaultdict(set)
    for path in directory.glob(f"{MANIFEST_PREFIX}*"):
        with contextlib.suppress(PermissionError):
            for name, content in _MANIFEST_LINE.findall(path.read_bytes()):
                digests[name.decode()].add(content.decode())
    return digests
