"""Work in background threads. Inflating files, NumPy and SciPy release the interpreter's lock."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

MAX_THREADS = 16  # Each holds a case in memory.


def get_thread_count() -> int:
    """Returns the number of worker threads: one per available core, up to `MAX_THREADS`."""
    return min(os.process_cpu_count() or 1, MAX_THREADS)


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yields `function(item)` for each of `items` in order, prefetching one item per thread."""
    with ThreadPoolExecutor(get_thread_count()) as executor:
        yield from executor.map(function, items, buffersize=get_thread_count())
