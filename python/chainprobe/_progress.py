"""Progress as a bar in a notebook or on a terminal, and the work's notes and warnings."""

import html
import sys
import time
import warnings
from typing import Any

from . import _native
from ._errors import ChainprobeWarning

# Seconds before a bar appears, and between two drawings of it.
DELAY = 0.5
REDRAW = 0.2


def _in_notebook() -> bool:
    ipython: Any = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class NotebookBar:
    def __init__(self) -> None:
        self._handle: Any = None

    def draw(self, task: str, fraction: float, status: str) -> None:
        markup = f'{html.escape(task)} <progress max="1" value="{fraction:.3f}"></progress> {status}'
        self._show({"text/html": markup, "text/plain": f"{task} {status}"})

    def clear(self) -> None:
        if self._handle is not None:
            self._show({"text/html": "", "text/plain": ""})

    def _show(self, content: dict[str, str]) -> None:
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)


class TerminalBar:
    def __init__(self) -> None:
        self._length = 0

    def draw(self, task: str, fraction: float, status: str) -> None:
        self._write(f"{task[:40]} {'#' * round(15 * fraction):.<15} {status}")

    def clear(self) -> None:
        if self._length:
            self._write("")

    def _write(self, line: str) -> None:
        print(f"\r{line:{self._length}}\r", end="", file=sys.stderr, flush=True)
        self._length = len(line)


class Display:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._bar: NotebookBar | TerminalBar | None = None
        if not quiet and _in_notebook():
            self._bar = NotebookBar()
        elif not quiet and sys.stderr is not None and sys.stderr.isatty():
            self._bar = TerminalBar()
        self._next_drawing = time.monotonic() + DELAY
        # The first report of the current task. The time left is estimated from it, since a task may start part done.
        self._task = ""
        self._first_time = 0.0
        self._first_fraction = 0.0

    def update(self, monitor: _native.Monitor) -> None:
        for text, is_warning in monitor.messages():
            self.close()
            if is_warning:
                warnings.warn(text.removeprefix("Warning: "), ChainprobeWarning, stacklevel=6)
            elif not self._quiet:
                print(text, file=sys.stderr)
        current = monitor.task()
        now = time.monotonic()
        if self._bar is not None and current is not None and now >= self._next_drawing:
            task, fraction = current
            self._bar.draw(task, fraction, self._status(task, fraction, now))
            self._next_drawing = now + REDRAW

    def _status(self, task: str, fraction: float, now: float) -> str:
        if task != self._task or fraction < self._first_fraction:
            self._task = task
            self._first_time = now
            self._first_fraction = fraction
        if fraction <= self._first_fraction:
            return f"{fraction:.0%}"
        left = (now - self._first_time) * (1 - fraction) / (fraction - self._first_fraction)
        return f"{fraction:.0%}, about {_duration(left)} left"

    def close(self) -> None:
        if self._bar is not None:
            self._bar.clear()
