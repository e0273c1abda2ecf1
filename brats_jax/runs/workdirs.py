"""Where a run trains: in its directory, or in a local copy that is mirrored to a bucket."""

import contextlib
import dataclasses
import hashlib
import mimetypes
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from brats_jax.errors import UserError
from brats_jax.runs.buckets import BucketDirectory, download_blobs, select_committed
from brats_jax.runs.leases import Lease
from brats_jax.runs.resuming import RUN_FILES
from brats_jax.runtime import distributed
from brats_jax.runtime.output_directory import hash_file
from brats_jax.runtime.storage import get_url_scheme, refuse_url

# In this order, the run can resume wherever an upload is interrupted. Other files come last.
UPLOAD_ORDER = (
    "config.json",
    "split.json",
    "inherited.json",
    "best",
    "metrics.jsonl",
    "checkpoints",
)
PRUNED_PREFIXES = ("best/", "checkpoints/", "tensorboard/")  # No other object is ever deleted.


@dataclasses.dataclass(frozen=True)
class Workdir:
    """An open `--workdir`.

    Attributes:
      directory: The local directory to train in.
      name: The path or URL to show to the user.
      upload_changes: Mirrors `directory` to its bucket, if it has one.
    """

    directory: Path
    name: str
    upload_changes: Callable[[], None] = lambda: None


@contextlib.contextmanager
def open_workdir(location: Path | str) -> Iterator[Workdir]:
    """Yields the workdir at `location`, a path or a gs:// URL.

    Every process must see the same run, since any can be process 0 after a restart.
    """
    is_local = get_url_scheme(location) != "gs"
    distributed.require_same("--workdir", is_local or location, "Give each the same.")
    if is_local:
        refuse_url(location, "--workdir")
        directory = Path(location).expanduser().resolve()
        fix = "A restart could lose the run. Use a shared directory, or gs://BUCKET/DIRECTORY."
        distributed.require_shared(directory, fix)
        yield Workdir(directory, str(directory))
        return
    remote = BucketDirectory(location)
    with tempfile.TemporaryDirectory(prefix="brats-jax-") as temporary_directory:
        directory = Path(temporary_directory, remote.parts[-1]).resolve()
        if not distributed.is_primary():
            yield Workdir(directory, remote.url)
            return
        with Lease(remote) as lease, _show_url_in_errors(directory, remote.url):
            mirror = _BucketMirror(directory, remote, lease)
            remote.retry_on_conflict(mirror.download_run)
            yield Workdir(
                directory, remote.url, lambda: remote.retry_on_conflict(mirror.upload_run)
            )


@dataclasses.dataclass(frozen=True)
class _BucketMirror:
    """Keeps `remote` equal to `directory`.

    Attributes:
      transferred: The generation and SHA-256 digest of each object, as last transferred. A
        bucket's own checksums are missing from its listings under customer-managed keys.
    """

    directory: Path
    remote: BucketDirectory
    lease: Lease
    transferred: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)

    def download_run(self) -> None:
        listed = self.remote.list_blobs().items()
        blobs = {name: blob for name, blob in listed if name.partition("/")[0] in RUN_FILES}
        if blobs and "config.json" not in blobs:
            raise UserError(
                f"{self.remote.url} holds files of something else. Choose another --workdir."
            )
        blobs = select_committed(blobs)
        generations = {name: blob.generation for name, blob in blobs.items()}
        download_blobs(blobs, self.directory)
        for name, generation in generations.items():
            self.transferred[name] = generation, hash_file(self.directory / name)

    def upload_run(self) -> None:
        """Uploads the changed files, and only then deletes the outdated objects.

        Each write is conditional on the listed generation, and the lease is checked before it.
        So a process that stalls at any point cannot undo the work of its successor.
        """
        blobs, names = self.remote.list_blobs(), sorted(self._list_files(), key=_get_upload_rank)
        for name in names:
            content = (self.directory / name).read_bytes()
            digest = hashlib.sha256(content).hexdigest()
            generation = blobs[name].generation if name in blobs else 0
            if self.transferred.get(name) != (generation, digest):
                self.lease.require_held()
                blob = self.remote.create_blob(name)
                content_type = mimetypes.guess_type(name)[0] or "application/octet-stream"
                blob.upload_from_string(content, content_type, if_generation_match=generation)
                self.transferred[name] = blob.generation, digest
        for name in sorted(blobs.keys() - {*names}, key=_get_upload_rank, reverse=True):
            if name.startswith(PRUNED_PREFIXES):
                self.lease.require_held()
                blobs[name].delete(if_generation_match=blobs[name].generation)

    def _list_files(self) -> list[str]:
        """Skips temporary files and locks, which are hidden."""
        paths = [p.relative_to(self.directory) for p in self.directory.rglob("*") if p.is_file()]
        return [p.as_posix() for p in paths if not any(part.startswith(".") for part in p.parts)]


def _get_upload_rank(name: str) -> tuple[int, bool]:
    top_level = name.partition("/")[0]
    rank = UPLOAD_ORDER.index(top_level) if top_level in UPLOAD_ORDER else len(UPLOAD_ORDER)
    return rank, name.endswith("/info.json")


@contextlib.contextmanager
def _show_url_in_errors(directory: Path, url: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if isinstance(error.__cause__, OSError):  # It is about the local disk.
            raise
        raise UserError(str(error).replace(str(directory), url)) from error
