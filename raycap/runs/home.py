"""Where runs and caches live, and what names a cached result."""

import os
from pathlib import Path

import raycap
from raycap.errors import InputError
from raycap.files import file_fingerprint, fingerprint, local_path


def home() -> Path:
    return lasting_path(os.environ.get("RAYCAP_HOME") or "~/raycap")


def cache(kind: str, name: str) -> Path:
    return home() / "cache" / kind / name


def lasting_path(text: str | Path) -> Path:
    """An absolute path for output, outside the folder that Ray deletes when a submitted job ends."""
    path = local_path(text)
    if "working_dir_files" in path.parts:
        raise InputError(
            f"{text}: lies in the job's temporary folder, which Ray deletes; give an absolute path."
        )
    return path


def source_fingerprint(*packages: str) -> str:
    """Changes with the source of these sub-packages, or of all of raycap."""
    root = Path(raycap.__file__).parent
    files = sorted(file for package in packages or ("",) for file in (root / package).rglob("*.py"))
    return fingerprint([(str(file.relative_to(root)), file_fingerprint(file)) for file in files])
