"""The one way from an image file to pixels, for training and for `raycap caption`."""

import io
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from raycap.errors import InputError
from raycap.locations import Location, Uri, files_below

SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"})
MAX_PIXELS = 178_000_000
"""Just under the size at which Pillow refuses a picture."""
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")


class UnreadableImageError(InputError):
    """The message is the reason alone; the caller knows the file."""


def open_image(source: Location | bytes) -> Image.Image:
    """Decode to upright 8-bit RGB. Transparent parts become white."""
    try:
        source = source.read_bytes() if isinstance(source, Uri) else source
        with Image.open(
            io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS
        ) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(file)
            image.load()
    except UnidentifiedImageError:
        raise UnreadableImageError("not an image") from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"over {MAX_PIXELS // 10**6} million pixels") from None
    except Exception as error:  # Pillow's decoders and its EXIF parser have no common error
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from None
    return as_rgb(image)


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values, not scale them
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def squash(image: Image.Image, side: int) -> NDArray[np.uint8]:
    """Resize to (side, side, 3) without cropping, since a caption may name what is at the edge."""
    return np.array(image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC))


def find_photos(paths: Sequence[Location]) -> dict[str, Location]:
    """Files by name. Those in a folder are named by their path inside it; hidden ones are passed over."""
    found: dict[str, Location] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder; check the path.")
        named = {path.name: path}
        if path.is_dir():
            named = {
                name: file for name, file in files_below(path).items() if file.suffix.lower() in SUFFIXES
            }
        if not named:
            raise InputError(f"{path}: holds no photos; check the path.")
        for name, file in named.items():
            if found.setdefault(name, file) != file:
                raise InputError(f"{file} and {found[name]} would share an id; give the folder above both.")
    return found
