"""The same as `raycap ps3`, as a script for `ray job submit`."""

import sys

from raycap.cli import main

if __name__ == "__main__":
    main(["ps3", *sys.argv[1:]])
