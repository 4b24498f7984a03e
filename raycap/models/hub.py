"""Files from the Hugging Face hub, at a fixed commit where one is known."""

import sys
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from raycap.errors import InputError

COMMITS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
"""A node that starts next month must get the weights that the others have."""


class Pinned(NamedTuple):
    repository: str
    revision: str | None
    """None is the main branch."""


def pinned(model: str) -> Pinned:
    """`owner/name@revision` chooses its own revision."""
    repository, _, revision = model.partition("@")
    return Pinned(repository, revision or COMMITS.get(repository))


def fetch(repository: str, name: str) -> Path:
    """The hub is asked only if the file is not on disk."""
    source = pinned(repository)
    if file := _on_disk(source, name):
        return file
    try:
        return Path(huggingface_hub.hf_hub_download(source.repository, name, revision=source.revision))
    except Exception as error:  # the hub's client passes on its HTTP library's errors, of no common class
        # Earlier releases fetched the main branch, and a machine without a network may have only that.
        if "@" not in repository and (file := _on_disk(Pinned(repository, None), name)):
            print(f"raycap: cannot download {repository}@{source.revision}; using {file}", file=sys.stderr)
            return file
        raise _out_of_reach(source, name, error) from None


def whereabouts(model: str, name: str = "model.safetensors") -> str:
    """Says whether `fetch` would find the file on disk or on the hub, and downloads nothing."""
    source = pinned(model)
    if _on_disk(source, name):
        return "on disk"
    try:
        url = huggingface_hub.hf_hub_url(source.repository, name, revision=source.revision)
        huggingface_hub.get_hf_file_metadata(url, timeout=10)
    except Exception as error:
        raise _out_of_reach(source, name, error) from None
    return "on the hub"


def _on_disk(source: Pinned, name: str) -> Path | None:
    try:
        file = huggingface_hub.try_to_load_from_cache(source.repository, name, revision=source.revision)
    except ValueError:  # not a repository's name, as the download will say
        return None
    return Path(file) if isinstance(file, str) else None


def _out_of_reach(source: Pinned, name: str, error: Exception) -> InputError:
    option = f" --revision {source.revision}" if source.revision else ""
    return InputError(
        f"Cannot download {source.repository} ({type(error).__name__}); where huggingface.co is in reach, "
        f"run: hf download {source.repository} {name}{option}"
    )
