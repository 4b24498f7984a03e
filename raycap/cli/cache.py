"""`raycap cache`."""

import math
import re
import time
from argparse import ArgumentTypeError, Namespace
from datetime import datetime

from raycap.cli.options import Commands, add_command, positive
from raycap.home import home
from raycap.runs.cache import KINDS, entries, surplus, trim

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_SECONDS_IN_A_DAY = 86_400


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "cache", cache)
    about = "Delete the longest unused entries until at most this is left, such as 20GB. 0 deletes all."
    parser.add_argument("--trim", type=_size, metavar="SIZE", help=about)
    parser.add_argument("--older-than", type=positive, metavar="DAYS", help="Delete what is unused so long.")
    parser.add_argument("--dry-run", action="store_true", help="Name what would go, and delete nothing.")


def cache(arguments: Namespace) -> None:
    """Show the cache's size, or trim it. Runs and their models are never touched."""
    from rich.filesize import decimal

    if arguments.trim is not None or arguments.older_than:
        most_bytes = math.inf if arguments.trim is None else arguments.trim
        used_since = time.time() - arguments.older_than * _SECONDS_IN_A_DAY if arguments.older_than else 0
        if arguments.dry_run:
            going = surplus(entries(), most_bytes, used_since)
            for entry in going:
                print(f"{decimal(entry.size):>10}  {entry.path}")
        else:
            going = trim(most_bytes, used_since)
        size = decimal(sum(entry.size for entry in going))
        print(f"{'Would delete' if arguments.dry_run else 'Deleted'} {size}, entries: {len(going):,}")

    found = entries()
    print(f"{home() / 'cache'}: {decimal(sum(entry.size for entry in found))}")
    for kind, about in KINDS.items():
        if own := [entry for entry in found if entry.kind == kind]:
            size, used = decimal(sum(entry.size for entry in own)), datetime.fromtimestamp(own[-1].used)
            print(f"  {kind:<11}{size:>10}  entries: {len(own):<5,} last used {used:%Y-%m-%d}  {about}")


def _size(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(b?)", text.lower())
    # A bare 20 is far likelier to mean gigabytes than bytes, and would delete everything.
    if not match or (float(match[1]) and not (match[2] or match[3])):
        raise ArgumentTypeError(f"{text} is not a size such as 500MB or 20GB")
    return float(match[1]) * _UNITS[match[2]]
