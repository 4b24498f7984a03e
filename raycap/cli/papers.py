"""The papers' jobs, and `raycap prepare`."""

from argparse import Namespace

from raycap.cli.jobs import JOB_NAMES, add_job_command, job_kind
from raycap.cli.options import COLUMN_OPTIONS, Commands, add_command, add_settings, request
from raycap.data.prepared import UNFINISHED, is_prepared_from, write_prepared
from raycap.data.readers.discovery import read_data
from raycap.data.split import SplitRule
from raycap.data.table import PhotoTable
from raycap.engine.photos import hashed_on_the_cluster
from raycap.engine.request import Request
from raycap.home import lasting_path
from raycap.papers.jobs import SETTINGS
from raycap.papers.settings import TurboSettings
from raycap.runs.folder import check_unused

_DECIDE_FEATURES = ("preset", "max_", "device", "threads", "precision", "backbone", "judging", "drawing.size")


def add_commands(commands: Commands) -> None:
    for name, settings_class in SETTINGS.items():
        add_settings(add_job_command(commands, name), settings_class)

    parser = add_command(commands, "prepare", prepare)
    parser.add_argument("data", help="A raw data set, or `scenes`.")
    parser.add_argument("--out", metavar="FOLDER", help="For a prepared data set, which holds the photos.")
    about = "Whose features to cache. By default turbo's, or ps3's if turbo cannot use them."
    parser.add_argument("--job", choices=JOB_NAMES, help=about)
    parser.add_argument("--base", help="The job's --base.")
    add_settings(parser, TurboSettings, only=(*_DECIDE_FEATURES, *COLUMN_OPTIONS))


def prepare(arguments: Namespace) -> None:
    """Store a data set's features, as a job does on first use. With --out, also pack it into a few files."""
    out = lasting_path(arguments.out) if arguments.out else None
    base = {"base": arguments.base} if arguments.base else {}
    asked = request(arguments, data=arguments.data, **base)
    job = arguments.job or ("turbo" if _suits_turbo(asked) else "ps3")
    settings = job_kind(job).resolve(asked)

    data = read_data(settings.data if isinstance(settings.data, str) else settings.data[0], settings)
    sources = hashed_on_the_cluster([data], settings)
    table = PhotoTable.of(sources, SplitRule(most=0))  # each job draws its own validation photos
    to_write = out if out and not is_prepared_from(out, table.photos) else None
    if to_write and not (to_write / UNFINISHED).exists():
        check_unused(to_write)
    title = f"raycap prepare: for {job}, preset {settings.preset}, data {data.source}"
    print(title, *table.lines(), sep="\n", flush=True)

    from raycap.engine.driver import store_features
    from raycap.papers.models import feature_extractor, with_checked_networks

    settings = with_checked_networks(settings, asked)
    if to_write:
        write_prepared(table.sources[0], table.photos, to_write, settings.max_skipped)
    photos = [photo for photo in table.photos if photo.split != "test"]
    store_features(settings, feature_extractor(settings), photos)
    if out:
        print(f"Prepared: {out}")


def _suits_turbo(asked: Request) -> bool:
    """Its loop needs a classifier that sees whole pictures."""
    given = asked.given
    if any(name.startswith(("judging.", "drawing.")) for name in given):
        return True
    has_regions = str(given.get("backbone.grid", 1)) != "1" or given.get("backbone.features")
    return not (has_regions or "base" in given or "/" in str(given.get("backbone.name", "")))
