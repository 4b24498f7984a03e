"""What `raycap doctor` asks of a machine. Each check says what it found, or raises a clear error."""

import re
import shutil
import subprocess
import uuid
from pathlib import Path

from rich.filesize import decimal

from raycap.errors import InputError, RaycapError
from raycap.files import writing
from raycap.locations import Location

_LEAST_FREE_BYTES = 2 * 10**9
_JAVA_FOR_SPICE = range(8, 15)


class Shortcoming(RaycapError):
    """A job can still finish."""


def check_storage(folder: Location) -> str:
    """Write, read and delete a file."""
    probe, content = folder / f".raycap-{uuid.uuid4().hex}", uuid.uuid4().bytes * 4096
    try:
        with writing(probe) as scratch:
            scratch.write_bytes(content)
        read = probe.read_bytes()
        probe.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror or error}; check its permissions.") from None
    if read != content:
        raise InputError(f"{folder}: gave back other bytes than it got; use other storage.")
    if not isinstance(folder, Path):
        return f"{folder} can be written"
    if (free := shutil.disk_usage(folder).free) < _LEAST_FREE_BYTES:
        raise Shortcoming(f"{folder} has only {decimal(free)} free; `raycap cache --trim` makes room.")
    return f"{folder} can be written, and has {decimal(free)} free"


def check_hub_model(model: str) -> str:
    from raycap.models.hub import whereabouts

    if Path(model).expanduser().is_dir():
        if not any(Path(model).expanduser().glob("*.safetensors")):
            raise InputError(f"{model}: holds no .safetensors file; give the model's own folder.")
        return f"{model} is on disk"
    repository = model if "/" in model else f"timm/{model}"
    try:
        return f"{model} is {whereabouts(repository)}"
    except InputError as error:
        try:  # a large model comes in parts
            return f"{model} is {whereabouts(repository, 'model.safetensors.index.json')}"
        except InputError:
            raise error from None


def check_java() -> str:
    from raycap.metrics.java import _spice_models

    try:
        answer = subprocess.run(["java", "-version"], capture_output=True, text=True, timeout=10).stderr
    except (OSError, subprocess.TimeoutExpired):
        answer = ""
    if not (found := re.search(r'version "(?:1\.)?(\d+)', answer)):
        raise Shortcoming("No `java` answers, so scores will lack METEOR and SPICE; install Java 11.")
    if (version := int(found[1])) not in _JAVA_FOR_SPICE:
        raise Shortcoming(f"SPICE does not run on Java {version}; put Java 11 first on PATH.")
    if not _spice_models().exists():
        raise Shortcoming(
            "SPICE lacks its download; run: python -c 'from pycocoevalcap.spice.spice import Spice; Spice()'"
        )
    return f"Java {version} suits METEOR and SPICE"
