"""The same as `raycap turbo`, as a script for `ray job submit`."""

import sys

from raycap.cli import main

if __name__ == "__main__":
    main(["turbo", *sys.argv[1:]])
