"""The `chainprobe` command."""

import sys

from . import _native
from ._calls import script


def main() -> int:
    return _native.main(script(), sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
