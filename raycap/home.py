"""Where runs and caches live."""

import os
import tempfile
from pathlib import Path

from filelock import FileLock

from raycap.errors import InputError
from raycap.files import fingerprint
from raycap.locations import Location, location

_DEFAULT = "~/raycap"


def home() -> Location:
    return lasting_path(os.environ.get("RAYCAP_HOME") or _DEFAULT)


def local_home() -> Path:
    """For what needs a real disk: locks, logs and MLflow's own store."""
    return path if isinstance(path := home(), Path) else Path(_DEFAULT).expanduser()


def cache(kind: str, name: str) -> Location:
    return home() / "cache" / kind / name


def lock(subject: Location) -> FileLock:
    """Held against all jobs that could write the subject, whatever their home. It ends with its process."""
    if isinstance(subject, Path):
        subject.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(subject, Path) and subject.is_relative_to(local_home()):
        folder = local_home() / "locks"
    elif isinstance(subject, Path) and os.access(subject.parent, os.W_OK):
        return FileLock(subject.with_name(f".{subject.name}.lock"))
    else:  # an object store has no locks, so this one holds on this machine, where all drivers run
        folder = Path(tempfile.gettempdir(), f"raycap-locks-{os.getuid()}")
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / fingerprint(str(subject)))


def lasting_path(text: str | Location) -> Location:
    """A place for output, outside the folder that Ray deletes when a submitted job ends."""
    path = location(text)
    if isinstance(path, Path) and "working_dir_files" in path.parts:
        raise InputError(f"{text}: is in the job's own folder, which Ray deletes; give an absolute path.")
    return path
