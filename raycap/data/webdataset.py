"""WebDataset shards: tar files in which a photo and its text share a name."""

import tarfile
from collections.abc import Mapping

from raycap.errors import InputError
from raycap.locations import Location

SHARDS = (".tar", ".tar.gz", ".tgz")


def is_shard(name: str) -> bool:
    return name.lower().endswith(SHARDS)


def read_members(shards: Mapping[str, Location]) -> dict[str, tuple[str, bytes]]:
    """By name, each file's shard and bytes. Where shards repeat a name, the shard's name comes first."""
    contents = {name: _members(path) for name, path in shards.items()}
    keys = [key for files in contents.values() for key in {name.rpartition(".")[0] for name in files}]
    repeated = len(set(keys)) < len(keys)
    return {
        f"{shard}/{name}" if repeated else name: (shard, content)
        for shard, files in contents.items()
        for name, content in files.items()
    }


def _members(path: Location) -> dict[str, bytes]:
    """Nothing is unpacked onto the disk."""
    members = {}
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r|*") as archive:
            for member in archive:
                name = member.name.removeprefix("./")
                is_hidden = name.rpartition("/")[2].startswith(".")
                if member.isfile() and not is_hidden and (content := archive.extractfile(member)):
                    members[name] = content.read()
    except (tarfile.TarError, EOFError) as error:
        raise InputError(f"{path}: not a whole tar file ({error}); download it again.") from None
    return members
