"""Turns SIGTERM, SIGUSR1 and Ctrl-C into a request to save and stop."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator

from brats_jax.runtime import distributed

# mpirun forwards SIGUSR1, whereas after a SIGTERM it kills its ranks before they can save.
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@dataclasses.dataclass(frozen=True)
class StopSignal:
    """Stops every process at the same step, once `requested` is set on any of them."""

    requested: threading.Event

    def should_stop(self, *, at_sync_point: bool = True) -> bool:
        """Returns whether to stop. Several processes check only if `at_sync_point` is true."""
        if distributed.get_process_count() > 1 and not at_sync_point:
            return False
        if any(distributed.gather_json([self.requested.is_set()])):
            self.requested.set()
            return True
        return False


@contextlib.contextmanager
def handle_stop_signals() -> Iterator[threading.Event]:
    """Yields an event that the first signal sets. A second Ctrl-C raises `KeyboardInterrupt`."""
    requested = threading.Event()

    def handle_signal(number: int, _: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
