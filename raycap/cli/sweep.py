"""`raycap sweep`."""

import argparse
from dataclasses import replace

from raycap.cli.options import Commands, Parser, add_command, add_settings, positive, request
from raycap.locations import location
from raycap.recipes.launch import JOBS
from raycap.sweeps.space import Space


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "sweep", sweep)
    parser.add_argument("space", metavar="SPACE.yaml", help="The job, and the settings to search.")
    parser.add_argument(
        "options",
        nargs=argparse.REMAINDER,
        help="--out, --trials, --parallel, and any option of the job. `SPACE.yaml --help` lists them.",
    )


def sweep(arguments: argparse.Namespace) -> None:
    """Search a job's settings with Ray Tune, from one shared pre-training."""
    path = location(arguments.space)
    space = Space.read(path)
    parser = Parser(
        prog="raycap sweep SPACE.yaml", usage="%(prog)s [--out SWEEP] [--trials N] [--SETTING X ...]"
    )
    parser.add_argument(
        "--out", metavar="SWEEP", help="By default a stopped sweep like this, or a new folder."
    )
    parser.add_argument(
        "--trials", type=positive, help="In place of the file's. Raise it to go on searching."
    )
    parser.add_argument("--parallel", type=positive, default=1, help="Trials at once, each with --workers.")
    add_settings(parser, JOBS[space.job])
    options = parser.parse_args(arguments.options)
    space = space.model_copy(update={"trials": options.trials or space.trials})
    asked = request(options)
    asked = replace(asked, options=space.settings | asked.options)
    asked.resolve(JOBS[space.job])
    space.check(path, asked)
    from raycap.sweeps.sweep import run_sweep

    run_sweep(space, asked, options.out, options.parallel)
