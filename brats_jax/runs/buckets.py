"""Runs in a Google Cloud Storage bucket. They have the same layout as on disk.

Google's client is slow to import, so only a gs:// URL imports it.
"""

import atexit
import contextlib
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from brats_jax.errors import UserError
from brats_jax.runs import hub
from brats_jax.runtime.storage import get_url_scheme, refuse_url

Blob = Any  # An object of the bucket, at the generation at which it was listed.
MAX_ATTEMPTS = 5
_PREDICTION_FILE = (
    r"crossval\.json|(fold\d+/)?((config|split|inherited)\.json|(best|checkpoints)/.+)"
)
_CHECKPOINT_FILE = r"((?:fold\d+/)?(?:best|checkpoints)/\d+/).+"


class BucketDirectory:
    """The objects under the gs:// URL `url`, by their names relative to it."""

    def __init__(self, url: Path | str) -> None:
        from google.cloud import storage

        self.parts = [part for part in str(url).split("/")[1:] if part]
        self.url = f"gs://{'/'.join(self.parts)}"
        has_bucket = self.parts and re.fullmatch(r"[a-z0-9][a-z0-9._-]*[a-z0-9]", self.parts[0])
        if not has_bucket or {".", ".."} & {*self.parts}:
            raise UserError(f"A bucket URL must be gs://BUCKET/DIRECTORY; got {self.url}.")
        self._prefix = "".join(f"{part}/" for part in self.parts[1:])
        with self.translate_errors():
            self._bucket = storage.Client(project=None).bucket(self.parts[0])

    def create_blob(self, name: str) -> Blob:
        """Returns a handle for writing the object `name`."""
        return self._bucket.blob(self._prefix + name)

    def find_blob(self, name: str = "") -> Blob | None:
        """Returns the object `name` if it exists. The default is the object at the URL itself."""
        path = (self._prefix + name).rstrip("/")
        return self._bucket.get_blob(path) if path else None

    def list_blobs(self) -> dict[str, Blob]:
        """Returns the objects by name, without directory markers and names that contain ".."."""
        blobs = self._bucket.list_blobs(prefix=self._prefix)
        by_name = {blob.name.removeprefix(self._prefix): blob for blob in blobs}
        return {name: blob for name, blob in by_name.items() if not {"", ".."} & {*name.split("/")}}

    def retry_on_conflict[T](self, operation: Callable[[], T]) -> T:
        """Returns `operation()`, which is repeated if an object changed after it was listed."""
        from google.api_core.exceptions import NotFound, PreconditionFailed

        with self.translate_errors():
            for _ in range(MAX_ATTEMPTS - 1):
                with contextlib.suppress(NotFound, PreconditionFailed):
                    return operation()
            return operation()

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raises the client's errors as `UserError`."""
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.exceptions import GoogleAuthError
        from google.cloud.storage.exceptions import DataCorruption

        try:
            yield
        except (GoogleAPIError, GoogleAuthError, DataCorruption) as error:
            raise UserError(
                f"Could not use {self.url}: {str(error).rstrip('.')}. Check the bucket's name and "
                "your access to it; `gcloud auth application-default login` gives credentials."
            ) from error


def get_local_path(run: Path | str) -> Path:
    """Returns a local path for `run`, which is a run, a cross-validation or a file.

    Of a gs:// URL, the files that prediction needs are downloaded, and deleted at exit.
    An hf:// URL names an export, which is downloaded to the cache.
    """
    if get_url_scheme(run) == "hf":
        return hub.download_export(run)
    if get_url_scheme(run) != "gs":
        refuse_url(run, "A run")
        return Path(run).expanduser()
    remote, temporary_directory = BucketDirectory(run), tempfile.mkdtemp(prefix="brats-jax-")
    atexit.register(shutil.rmtree, temporary_directory, ignore_errors=True)
    local_path = Path(temporary_directory, *remote.parts)

    def download_run() -> None:
        if blob := remote.find_blob():
            download_blobs({local_path.name: blob}, local_path.parent)
        elif blobs := _select_for_prediction(select_committed(remote.list_blobs())):
            download_blobs(blobs, local_path)
        else:
            raise UserError(f"{remote.url} holds no run, and is no exported file.")

    remote.retry_on_conflict(download_run)
    return local_path


def select_committed(blobs: Mapping[str, Blob]) -> dict[str, Blob]:
    """Returns `blobs` without the checkpoints that lack `info.json`, which is uploaded last."""

    def is_committed(name: str) -> bool:
        match = re.fullmatch(_CHECKPOINT_FILE, name)
        return not match or f"{match[1]}info.json" in blobs

    return {name: blob for name, blob in blobs.items() if is_committed(name)}


def download_blobs(blobs: Mapping[str, Blob], directory: Path) -> None:
    """Replaces the contents of `directory` with `blobs`, which are by relative path."""
    shutil.rmtree(directory, ignore_errors=True)
    for name, blob in blobs.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        blob.download_to_filename(str(directory / name))


def _select_for_prediction(blobs: Mapping[str, Blob]) -> dict[str, Blob]:
    """Skips the training states of a run that has best weights, which are much smaller."""
    names = [name for name in blobs if re.fullmatch(_PREDICTION_FILE, name)]
    skipped = tuple({f"{n.partition('best/')[0]}checkpoints/" for n in names if "best/" in n})
    return {name: blobs[name] for name in names if not name.startswith(skipped)}
