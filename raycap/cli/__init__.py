"""The `raycap` command. Each command imports torch and Ray only once its input has been checked."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from raycap.cli.options import Parser
from raycap.errors import RaycapError, is_full_disk, own_words
from raycap.home import home
from raycap.locations import without_secrets
from raycap.version import __version__

_ABOUT = "Train image captioners on Ray from many images and few captions."
_INTERRUPTED_STATUS = 130  # as a shell reports SIGINT

_COMMANDS_BY_MODULE = {
    "train": ("inspect", "train"),
    "papers": ("turbo", "ps3", "pretrain", "prepare"),
    "evaluate": ("evaluate",),
    "export": ("export",),
    "sweep": ("sweep",),
    "experiments": ("table", "coco-half"),
    "choose": ("choose",),
    "caption": ("caption",),
    "draw": ("draw",),
    "score": ("score",),
    "compare": ("compare",),
    "download": ("download",),
    "cluster": ("mlflow-server", "watch-spot"),
    "cache": ("cache",),
    "doctor": ("doctor",),
}


def build_parser(arguments: Sequence[str] = ()) -> Parser:
    """For these arguments. Where they name a command, no other command's module is imported."""
    parser = Parser(prog="raycap", description=_ABOUT)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _modules_needed(arguments):
        import_module(f"raycap.cli.{module}").add_commands(commands)
    return parser


def _modules_needed(arguments: Sequence[str]) -> list[str]:
    command = arguments[0] if arguments else None
    for module, commands in _COMMANDS_BY_MODULE.items():
        if command in commands:
            return [module]
    return list(_COMMANDS_BY_MODULE)


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
    _make_collections_rare()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a caption may not fit the terminal's encoding

    with _failures_in_one_line():
        parsed = build_parser(arguments).parse_args(arguments)
        parsed.run(parsed)
        sys.stdout.flush()


def _make_collections_rare() -> None:
    """The garbage collector walks all of torch's objects, which costs seconds in imports and at the exit."""
    gc.set_threshold(50_000, 20, 1000)
    atexit.register(gc.freeze)


@contextmanager
def _failures_in_one_line() -> Iterator[None]:
    """Exits without a traceback where the user can mend the cause."""
    try:
        yield
    except RaycapError as error:
        sys.exit(f"raycap: {without_secrets(own_words(error))}")
    except BrokenPipeError:
        null_device = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_device, sys.stdout.fileno())  # or the last flush would fail too
        sys.exit("raycap: stopped, since its output was closed early.")
    except OSError as error:
        if is_full_disk(error):
            where = error.filename or f"The output, or {home()}"
            sys.exit(f"raycap: {where}: the disk is full. Free some space, and run the command again.")
        if error.filename is None:
            raise
        sys.exit(f"raycap: {error.filename}: {error.strerror}; check the path, its permissions and the disk.")
    except KeyboardInterrupt:
        print("raycap: stopped. Run the same command to resume.", file=sys.stderr)
        sys.exit(_INTERRUPTED_STATUS)
