"""Files from the Hugging Face hub."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError

from raycap.errors import InputError


def fetch(repository: str, name: str) -> Path:
    """The hub is asked only if the file is not on disk."""
    try:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, name, local_files_only=True))
        except LocalEntryNotFoundError:
            return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # the hub's client passes on its HTTP library's errors, of no common class
        raise InputError(
            f"Cannot download {repository} ({type(error).__name__}); where huggingface.co is in reach, "
            f"run: hf download {repository} {name}"
        ) from None
