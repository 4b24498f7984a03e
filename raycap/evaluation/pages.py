"""HTML pages that need no other file. All text in them is escaped."""

import base64
import io
from importlib.resources import files

import jinja2
from PIL import Image

_PHOTO_SIDE = 360


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["embedded"] = embedded
    return environment.from_string((files(__package__) / template).read_text(encoding="utf-8")).render(values)


def embedded(picture: Image.Image, side: int = _PHOTO_SIDE) -> str:
    small = picture.copy()
    small.thumbnail((side, side))
    small.save(file := io.BytesIO(), "JPEG", quality=88)
    return data_address("image/jpeg", file)


def data_address(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
