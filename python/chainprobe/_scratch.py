"""Where a result stays until it is saved."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path


class Scratch:
    """A private temporary folder. It is removed with its last holder, or when Python exits."""

    def __init__(self, name: str) -> None:
        root = tempfile.mkdtemp(prefix="chainprobe-")
        self.folder = Path(root, name)
        weakref.finalize(self, _remove, root, os.getpid())


def _remove(root: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(root, ignore_errors=True)
