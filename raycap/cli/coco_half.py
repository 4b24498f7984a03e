"""`raycap coco-half`."""

from argparse import Namespace

from raycap.cli.options import Commands, add_command
from raycap.locations import location


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "coco-half", coco_half)
    parser.add_argument("coco", help="The folder of COCO 2014.")
    parser.add_argument("ids", metavar="IDS.txt", help="The validation images to keep, an id on each line.")


def coco_half(arguments: Namespace) -> None:
    """Write the --data file of PS3's tables: COCO 2014 with one half of its validation images."""
    from raycap.tables.coco_half import write_coco_half

    print(f"Wrote {write_coco_half(location(arguments.coco), location(arguments.ids))}")
