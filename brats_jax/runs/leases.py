"""The lock of a run in a bucket, where nothing releases it for a process that has died.

Its holder rewrites it periodically. Another process takes it after observing no change for
`TIMEOUT_SECONDS`, so no clocks need agree. Each write is conditional on the generation that it
replaces, so the bucket accepts only one of two concurrent writers.
"""

import contextlib
import logging
import socket
import threading
import time
import uuid
from typing import Self

from brats_jax.errors import UserError
from brats_jax.runs.buckets import Blob, BucketDirectory

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS: float = 60
RENEWALS_PER_TIMEOUT = 6
LOCK_NAME = ".lock"


class Lease(contextlib.AbstractContextManager):
    """Holds the lock of `remote` while the context is open."""

    def __init__(self, remote: BucketDirectory) -> None:
        self._remote, self._released = remote, threading.Event()
        self._holder = {"host": socket.gethostname(), "token": uuid.uuid4().hex}
        self._renewal_thread = threading.Thread(target=self._renew_periodically, daemon=True)

    def __enter__(self) -> Self:
        self._remote.retry_on_conflict(self._acquire_lock)
        self._renewal_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewal_thread.join()
        # After a failure here, the lease expires.
        with contextlib.suppress(UserError, OSError), self._remote.translate_errors():
            lock = self.require_held()
            lock.delete(if_generation_match=lock.generation)

    def require_held(self) -> Blob:
        """Returns the lock object. Raises `UserError` if another process has taken it."""
        lock = self._remote.find_blob(LOCK_NAME)
        if not lock or lock.metadata != self._holder:
            raise UserError(
                f"Another process has taken over {self._remote.url}, so this one saves nothing "
                "more there. Let that one train, or choose another --workdir."
            )
        return lock

    def _acquire_lock(self) -> None:
        lock = self._remote.find_blob(LOCK_NAME)
        if lock and lock.metadata != self._holder:
            lock = self._wait_until_expired(lock)
        self._write_lock(lock.generation if lock else 0)

    def _wait_until_expired(self, lock: Blob) -> Blob | None:
        """Returns the expired `lock`, or None if its holder has released it."""
        host = (lock.metadata or {}).get("host", "another host")
        logger.info(f"The run is locked. Waiting {TIMEOUT_SECONDS:g} s for a renewal by {host}.")
        for _ in range(2 * RENEWALS_PER_TIMEOUT):
            time.sleep(TIMEOUT_SECONDS / RENEWALS_PER_TIMEOUT / 2)
            if not (current := self._remote.find_blob(LOCK_NAME)):
                return None
            if current.generation != lock.generation:
                raise UserError(
                    f"Another process is training in {self._remote.url}. Stop it, or choose "
                    "another --workdir."
                )
        return lock

    def _renew_periodically(self) -> None:
        while not self._released.wait(TIMEOUT_SECONDS / RENEWALS_PER_TIMEOUT):
            # If a failure loses the lease, `require_held` reports it before the next upload.
            with contextlib.suppress(UserError, OSError), self._remote.translate_errors():
                self._write_lock(self.require_held().generation)

    def _write_lock(self, generation: int) -> None:
        lock = self._remote.create_blob(LOCK_NAME)
        lock.metadata = self._holder
        lock.upload_from_string("", if_generation_match=generation)
