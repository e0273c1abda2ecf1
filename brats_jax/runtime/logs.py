"""Logging for the commands. Importing the library configures no handler."""

import contextlib
import logging
from collections.abc import Iterator

from brats_jax.runtime import distributed


class _StdoutHandler(logging.Handler):
    """Unlike `StreamHandler`, it follows `contextlib.redirect_stdout`."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), flush=True)


def configure_logging() -> None:
    """Writes the package's messages to standard output, on process 0 only."""
    handler = _StdoutHandler()
    handler.addFilter(lambda _: distributed.is_primary())
    logger = logging.getLogger("brats_jax")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


@contextlib.contextmanager
def print_messages() -> Iterator[None]:
    """Prints what a command would, unless the caller has configured the `brats_jax` logger."""
    logger = logging.getLogger("brats_jax")
    if logger.handlers or logger.level:
        yield
        return
    configure_logging()
    try:
        yield
    finally:
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)
