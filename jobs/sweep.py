"""The same as `raycap sweep`, as a script for `ray job submit`."""

import sys

from raycap.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
