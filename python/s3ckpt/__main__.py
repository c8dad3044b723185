"""Runs the s3ckpt command that came with the package."""

import os
import signal
import sys

from ._native import BUILT


def main() -> None:
    # Python ignores these, and a program that it starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(BUILT / "s3ckpt", ["s3ckpt", *sys.argv[1:]])


if __name__ == "__main__":
    main()
