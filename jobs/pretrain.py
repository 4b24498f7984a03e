"""The same as `raycap pretrain`, as a script for `ray job submit`."""

import sys

from raycap.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
