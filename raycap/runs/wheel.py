"""The running raycap as a wheel. An installed package has no project to build one from."""

import base64
import hashlib
from importlib import metadata
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import raycap
from raycap.locations import files_below

_FIELDS = ("Summary", "Requires-Python", "Provides-Extra", "Requires-Dist")


def write_wheel(folder: Path) -> Path:
    root, info = Path(raycap.__file__).parent, f"raycap-{raycap.__version__}.dist-info"
    files = {
        f"raycap/{name}": file.read_bytes()
        for name, file in files_below(root).items()
        if "__pycache__" not in name
    }
    files |= {f"{info}/{name}": text.encode() for name, text in _descriptions().items()}
    record = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()

    folder.mkdir(parents=True, exist_ok=True)
    with ZipFile(
        path := folder / f"raycap-{raycap.__version__}-py3-none-any.whl", "w", ZIP_DEFLATED
    ) as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    return path


def _descriptions() -> dict[str, str]:
    installed = metadata.distribution("raycap")
    lines = ["Metadata-Version: 2.1", "Name: raycap", f"Version: {raycap.__version__}"]
    lines += [f"{field}: {value}" for field in _FIELDS for value in installed.metadata.get_all(field, [])]
    descriptions = {
        "METADATA": "\n".join(lines) + "\n",
        "WHEEL": "Wheel-Version: 1.0\nGenerator: raycap\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "[console_scripts]\nraycap = raycap.cli:main\n",
    }
    if licence := installed.read_text("licenses/LICENSE"):
        descriptions["LICENSE"] = licence
    return descriptions


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
