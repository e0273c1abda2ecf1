"""Runs a module as a program, and exits as soon as its standard input closes.

The parent process holds the other end of that pipe. The operating system closes it however the
parent exits, even by `kill -9`, so no child outlives its parent.
"""

import os
import runpy
import sys
import threading


def _exit_on_eof() -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os._exit(1)  # At once, so that a restart finds the run unlocked. Checkpoints are atomic.


if __name__ == "__main__":
    threading.Thread(target=_exit_on_eof, daemon=True).start()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
