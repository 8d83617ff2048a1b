"""Native work runs in a thread of its own, without the GIL.

The caller's thread waits in Python, so an interrupt reaches it with no signal handler of ours. It also does all that
the user can observe: it shows the progress, and calls the functions of their edits.
"""

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from . import _native
from ._errors import RunError
from ._progress import Display

T = TypeVar("T")

# Seconds between two polls of the progress.
TICK = 0.1
# Seconds for which an interrupt waits for the work. After that the work stops on its own, at its next layer or step.
PATIENCE = 2.0

_first_process: int | None = None


def _refuse_forks() -> None:
    global _first_process
    _first_process = _first_process or os.getpid()
    if _first_process != os.getpid():
        raise RunError(
            "this process was forked from one that had used chainprobe, whose threads a fork does not copy; start it "
            'with multiprocessing.get_context("spawn")'
        )


class Work:
    """One call into the native module."""

    def __init__(self, quiet: bool) -> None:
        self._display = Display(quiet)
        self._monitor = _native.Monitor()
        # What the worker asks the caller's thread to do. None says that it has ended.
        self._errands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._is_over = False
        self._worker: threading.Thread | None = None

    def run(self, compute: Callable[[_native.Monitor], T]) -> T:
        _refuse_forks()
        outcome: Future[T] = Future()

        def in_background() -> None:
            try:
                outcome.set_result(compute(self._monitor))
            except BaseException as error:
                outcome.set_exception(error.with_traceback(None))
            self._errands.put(None)

        self._worker = threading.Thread(target=in_background, name="chainprobe", daemon=True)
        try:
            self._worker.start()
            self._serve()
        except BaseException:
            # Cancel only on an exception, since a model keeps the monitor that it was loaded with.
            self._monitor.cancel()
            raise
        finally:
            self._is_over = True
            self._display.close()
            self.wait(PATIENCE)
        return outcome.result()

    def wait(self, seconds: float | None = None) -> None:
        """Waits for the worker thread, which may outlive an interrupt."""
        if self._worker is not None and self._worker.is_alive():
            self._worker.join(seconds)

    def _serve(self) -> None:
        while True:
            try:
                errand = self._errands.get(timeout=TICK)
            except queue.Empty:
                _native.trim()
                self._display.update(self._monitor)
                continue
            self._display.update(self._monitor)
            if errand is None:
                return
            errand()

    def ask_caller(self, function: Callable[[], T]) -> T:
        """Lets the worker run `function` in the caller's thread. If it raises, `run` ends there, and this fails too."""
        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._errands.put(lambda: answers.put(function()))
        while not self._is_over:
            try:
                answer: T = answers.get(timeout=TICK)
                return answer
            except queue.Empty:
                continue
        raise RunError("the work was cancelled")
