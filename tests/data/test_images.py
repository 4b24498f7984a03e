import io

import numpy as np
import pytest
from PIL import Image

from raycap.data.images import UnreadableImageError, find_photos, open_image
from raycap.errors import InputError

GREYS = np.kron(np.array([[30, 90, 150], [210, 60, 250]], np.uint8), np.ones((16, 16), np.uint8))


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(Image.fromarray(GREYS).rotate(90, expand=True), "JPEG", exif=exif)


@pytest.mark.parametrize(
    "content",
    [
        saved(Image.fromarray(GREYS), "JPEG"),
        saved(Image.fromarray(GREYS).convert("CMYK"), "JPEG"),
        saved(Image.fromarray(GREYS).convert("RGBA"), "PNG"),
        saved(Image.fromarray(GREYS).convert("P"), "PNG"),
        saved(Image.fromarray(GREYS.astype(np.uint16) * 257), "PNG"),
        saved(Image.fromarray(GREYS), "WEBP", lossless=True),
        rotated(),
    ],
    ids=["grey", "cmyk", "rgba", "slopes", "16-bit", "webp", "exif"],
)
def test_every_kind_gives_the_same_upright_picture(content):
    pixels = np.asarray(open_image(content)).astype(int)
    assert pixels.shape == (32, 48, 3)
    assert abs(pixels - GREYS[..., None]).max() <= 3


def test_transparent_parts_are_white():
    assert open_image(saved(Image.new("RGBA", (2, 2)), "PNG")).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("content", [b"", b"text", saved(Image.effect_noise((64, 64), 50), "JPEG")[:1200]])
def test_damaged_files_are_refused(content):
    with pytest.raises(UnreadableImageError):
        open_image(content)


def test_photos_are_named_by_their_path_in_the_folder(tmp_path):
    for name in ("a/1.JPG", "b/1.JPG", "b/._1.JPG", "b/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list(find_photos([tmp_path])) == ["a/1.JPG", "b/1.JPG"]
    with pytest.raises(InputError, match="share an id"):
        find_photos([tmp_path / "a", tmp_path / "b"])
