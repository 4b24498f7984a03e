"""The one way from an image file to pixels, for training and for `raycap caption`."""

import io
import re
import threading
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from raycap.errors import InputError
from raycap.locations import Location, StorageError, Uri

pillow_heif.register_heif_opener()
Image.init()
# Pillow hands these to another program, or knows only their headers.
_NOT_DECODED = {"EPS", "WMF", "MPEG", "HDF5", "GRIB", "BUFR", "IPTC"}
FORMATS = tuple(name for name in Image.ID if name not in _NOT_DECODED)

SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"})
"""Of the pictures that raycap writes."""
_KNOWN = Image.registered_extensions()
PHOTO_SUFFIXES = frozenset({".mpo", *(suffix for suffix, name in _KNOWN.items() if name in FORMATS)})
UNREAD_SUFFIXES = frozenset(
    {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw"}
    | {".dcm", ".eps", ".exr", ".jxl", ".svg"}
)
"""Pictures that Pillow does not decode. Of some camera RAW files it would give the thumbnail."""
UNREAD_REASON = "this kind of picture is not read; convert it to JPEG or PNG"
MAX_PIXELS = 178_000_000
"""Just under the size at which Pillow refuses a picture."""
SEEN_SIDE = 1024
"""No network sees a photo larger."""
_LARGE = 16_000_000
_one_large = threading.Lock()
"""Threads decode one picture of that many pixels at a time."""
_DARK = 64
"""Where no high byte reaches this, a sensor filled 14 bits or fewer."""
_SENSOR_BITS = (8, 10, 12, 14, 16)
_SAMPLE_FORMAT = 339
"""TIFF's tag that says whether integers have a sign."""


class UnreadableImageError(InputError):
    """The message is the reason alone; the caller knows the file."""


def open_image(source: Location | bytes, side: int | None = None) -> Image.Image:
    """Decode to upright 8-bit RGB. Transparent parts become white. With a `side`, it is `shrunk`."""
    if not isinstance(source, bytes) and source.suffix.lower() in UNREAD_SUFFIXES:
        raise UnreadableImageError(UNREAD_REASON)
    try:
        source = source.read_bytes() if isinstance(source, Uri) else source
        with _opened(source) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if side:
                file.draft(None, (side, side))  # a JPEG can be decoded at a half, a quarter or an eighth
            with _one_large if file.width * file.height > _LARGE else nullcontext():
                return shrunk(_decoded(file, source), side)
    except StorageError:
        raise
    except UnidentifiedImageError:
        raise UnreadableImageError("not an image") from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"over {MAX_PIXELS // 10**6} million pixels") from None
    except Exception as error:  # Pillow's decoders and its EXIF parser have no common error
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from None


def _opened(source: Path | bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS)


def _decoded(file: ImageFile.ImageFile, source: Path | bytes) -> Image.Image:
    unsigned = file.format == "TIFF" and file.getexif().get(_SAMPLE_FORMAT, 1) == 1
    is_deep_colour = bool(re.search(r"\bRGB[AX]?;16[BLN]", str(file.tile)))
    file.load()
    if is_deep_colour and np.asarray(file)[..., :3].max() < _DARK:
        file.paste(_from_both_bytes(file, source))
    ImageOps.exif_transpose(file, in_place=True)
    if unsigned and file.mode == "I":  # Pillow reads every 32-bit integer as signed
        return as_rgb(Image.fromarray(_eight_bits(np.asarray(file).view(np.uint32))))
    return as_rgb(file)


def _from_both_bytes(high: Image.Image, source: Path | bytes) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it gives the low one."""

    def swapped(mode: str) -> str:
        return mode[:-1] + ("L" if mode.endswith("B") else "B")

    with _opened(source) as low:
        for place, tile in enumerate(low.tile):
            own: Any = tile.args
            low.tile[place] = tile._replace(
                args=swapped(own) if isinstance(own, str) else (swapped(own[0]), *own[1:])
            )
        values = np.asarray(high).astype(np.uint16) << 8 | np.asarray(low)
    return Image.fromarray(np.dstack([_eight_bits(part) for part in np.dsplit(values, [3])]))


def shrunk(image: Image.Image, side: int | None) -> Image.Image:
    """By the largest whole factor that leaves both its sides this long."""
    return image.reduce(factor) if side and (factor := min(image.size) // side) > 1 else image


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep values, not scale them
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bits(values: NDArray[np.integer | np.floating]) -> NDArray[np.uint8]:
    """A file does not say how many of its bits the sensor filled, so the values must."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if values.dtype.kind != "f" and low >= 0:
        needed = int(high).bit_length()
        bits = next((bits for bits in _SENSOR_BITS if bits >= needed), needed)
        return (values // 2 ** (bits - 8)).astype(np.uint8)
    if low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    shares = (np.nan_to_num(values.astype(np.float64), nan=low).clip(low, high) - low) / (high - low or 1)
    return (shares * 255).round().astype(np.uint8)


def squash(image: Image.Image, side: int) -> NDArray[np.uint8]:
    """Resize to (side, side, 3) without cropping, since a caption may name what is at the edge."""
    return np.array(image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC))


def suffix_of(name: str) -> str:
    """In lower case, with its dot."""
    found = re.search(r"\.[^./\\]*$", name)
    return found[0].lower() if found else ""


def is_photo(name: str, file: object) -> bool:
    """By its suffix. A file on this machine that has none is known by its first bytes."""
    if suffix_of(name) or not isinstance(file, Path):
        return suffix_of(name) in PHOTO_SUFFIXES
    try:
        with Image.open(file, formats=("JPEG", "PNG", "WEBP", "GIF", "TIFF", "HEIF")):
            return True
    except (OSError, Image.DecompressionBombError):
        return False
