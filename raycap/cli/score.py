"""`raycap score`."""

import json
import sys
from argparse import Namespace

from raycap.cli.options import Commands, add_command
from raycap.files import local_path


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "score", score)
    parser.add_argument("results", help="A JSON list of {image_id, caption}.")
    parser.add_argument("references", help="A COCO caption file or a Karpathy JSON file.")
    parser.add_argument("--json", action="store_true", help="Print JSON with pycocoevalcap's keys.")
    parser.add_argument("--no-java", action="store_true", help="Leave out METEOR and SPICE.")


def score(arguments: Namespace) -> None:
    """Score a results file against reference captions."""
    from raycap.data.results import read_scored_pairs
    from raycap.evaluation.table import comparison_table
    from raycap.metrics.captions import score_captions

    captions, references = read_scored_pairs(local_path(arguments.results), local_path(arguments.references))
    values, notes = score_captions(captions, references, java=not arguments.no_java)
    if len(captions) < len(references):
        notes.append(f"Scored {len(captions):,} of the {len(references):,} images that have references.")
    print(json.dumps(values, indent=1) if arguments.json else comparison_table({"score": values}))
    for note in notes:
        print(note, file=sys.stderr)
