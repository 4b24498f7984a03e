"""Which server is asked, and how much at once. The key is no setting, since settings are stored."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from raycap.settings import Settings
from raycap.text.phrases import counted

KEY_VARIABLE = "RAYCAP_SERVER_KEY"
EXAMPLES_IN_A_REQUEST = 3


def _checked_url(url: str) -> str:
    """Its errors do not repeat the URL, which may hold a key."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable():
        raise ValueError("is not the URL of an API; give one such as http://localhost:11434/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError(f"would be stored with its password or query; put the key into {KEY_VARIABLE}")
    return url.rstrip("/").removesuffix("/chat/completions")


class ServerSettings(Settings):
    server: Annotated[str, AfterValidator(_checked_url)] | None = None
    """The URL of an OpenAI-compatible API, such as http://localhost:11434/v1. The model is then one that
    this server has, and your photos are sent there."""
    server_requests: Annotated[int, Field(ge=1, le=256)] = 4
    """The most requests that wait for the server at one time."""
    server_pictures: Annotated[int, Field(ge=1)] = 1 + EXAMPLES_IN_A_REQUEST
    """The most pictures in a request: the photo, and those of its example captions."""

    @property
    def server_host(self) -> str:
        """With its port."""
        return urlsplit(self.server or "").netloc

    def what_is_sent(self, photos: int, examples: int) -> str:
        """For the user, before the first request. `examples` counts all the photos that may serve as one."""
        line = f"{counted(photos, 'photo')} to {self.server_host}, without metadata"
        if not examples:
            return f"{line}, and no example caption"
        each = min(examples, EXAMPLES_IN_A_REQUEST)
        pictures = min(each, self.server_pictures - 1)
        their_pictures = f"the pictures of {pictures}" if pictures else "none of their pictures"
        return f"{line}. With each go {each} of your {counted(examples, 'caption')}, and {their_pictures}"
