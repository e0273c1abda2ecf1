"""Runs processes that compile at the same time, and then measure one at a time."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

MESSAGE_PREFIX = "side_by_side: "  # Libraries also write to the standard output.


class Candidate(NamedTuple):
    """A Python script that calls `measure_in_turn`, with its arguments."""

    arguments: Sequence[Any]
    environment: Mapping[str, str] = {}


def measure_in_turn(measure: Callable[[], Any]) -> None:
    """In a candidate that has compiled, waits for its turn and reports the result of `measure`."""
    print(f"\n{MESSAGE_PREFIX}{{}}", flush=True)
    input()
    print(f"\n{MESSAGE_PREFIX}{json.dumps(measure())}", flush=True)


def run_candidates[Key](candidates: Mapping[Key, Candidate]) -> Iterator[tuple[Key, Any]]:
    """Yields each candidate's key and result. A failure's result is `{"error": its log's end}`."""
    with contextlib.ExitStack() as stack:
        processes, logs = {}, {}
        for key, (arguments, environment) in candidates.items():
            logs[key] = stack.enter_context(tempfile.TemporaryFile("w+"))
            processes[key] = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | dict(environment),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=logs[key],
                text=True,
            )
            stack.enter_context(processes[key])
            stack.callback(processes[key].kill)
        is_ready = {key: _read_message(process) is not None for key, process in processes.items()}
        for key, process in processes.items():
            if is_ready[key]:
                print(file=process.stdin, flush=True)
            result = _read_message(process)
            process.kill()  # Frees its device memory.
            logs[key].seek(0)
            yield key, result or {"error": logs[key].read()[-1000:]}


def _read_message(process: subprocess.Popen) -> Any:
    messages = (line for line in process.stdout if line.startswith(MESSAGE_PREFIX))
    return next((json.loads(line.removeprefix(MESSAGE_PREFIX)) for line in messages), None)
