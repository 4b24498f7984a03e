"""`raycap table`."""

import argparse
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace

from raycap.cli.options import Commands, Parser, add_command, add_settings, positive, request
from raycap.errors import InputError, TrainingError
from raycap.files import fingerprint, writing
from raycap.locations import location
from raycap.recipes.launch import JOBS, checked, with_networks
from raycap.recipes.request import option_name
from raycap.runs.folder import RunFolder
from raycap.runs.home import home, lasting_path
from raycap.tables.table import Table


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "table", table)
    parser.add_argument("table", metavar="TABLE.yaml", help="The rows, such as tables/turbo-2.yaml.")
    parser.add_argument(
        "options",
        nargs=argparse.REMAINDER,
        help="--out, --seeds, and any option of the job. `TABLE.yaml --help` lists them.",
    )


def table(arguments: argparse.Namespace) -> None:
    """Run the jobs of a paper's table, and write the results beside the published figures."""
    path = location(arguments.table)
    chosen = Table.read(path)
    parser = Parser(
        prog="raycap table TABLE.yaml", usage="%(prog)s [--out FOLDER] [--seeds N] [--SETTING X ...]"
    )
    parser.add_argument("--out", metavar="FOLDER", help="For the runs and table.md. Finished runs are kept.")
    parser.add_argument("--seeds", type=positive, default=1, help="Of the headline row, from --seed on. [1]")
    add_settings(parser, kind := JOBS[chosen.job])
    options = parser.parse_args(arguments.options)
    asked = request(options)
    if asked.config:
        raise InputError(f"--config: the rows of {path} name their configs; give settings as options.")
    out = lasting_path(asked.out or home() / "tables" / f"{path.stem}-{fingerprint(asked.options)[:4]}")
    first = asked.resolve(kind).seed

    runs, commands = chosen.runs(path.parent, range(first, first + options.seeds)), []
    for run in (run for own in runs.values() for run in own):
        own = replace(asked, options=asked.options | {"seed": run.seed}, config=str(run.config))
        folder = RunFolder(out / run.name)
        settings = checked(own, kind)[0]
        if folder.config.is_file():  # which has the revisions of its networks
            settings = with_networks(settings, own)
        folder.check_free_for(settings.model_dump(mode="json"))
        if not (folder.metrics.is_file() and folder.read_record().finished):
            given = [f"{option_name(name)}={value}" for name, value in own.options.items()]
            commands.append([chosen.job, f"--config={run.config}", *given, f"--out={folder.path}"])
    for command in commands:
        _run(command)

    from raycap.recipes.finished import FinishedRun
    from raycap.tables.markdown import table_text

    finished = {config: [FinishedRun.read(out / run.name) for run in own] for config, own in runs.items()}
    text = table_text(chosen, finished)
    with writing(out / "table.md") as scratch:
        scratch.write_text(text, encoding="utf-8")
    print(f"{text}\nWrote {out / 'table.md'}")


def _run(command: Sequence[str]) -> None:
    """Each job has a process of its own, and is what the printed command would be."""
    print(shlex.join(["raycap", *command]), flush=True)
    with subprocess.Popen([sys.executable, "-m", "raycap", *command]) as job:
        try:
            status = job.wait()
        except KeyboardInterrupt:
            job.wait()  # it got the signal too, and has a record to close
            raise
    if status:
        raise TrainingError("That job failed. The finished ones are kept; mend it, and run the table again.")
