"""A stand-in for the Grocery Store Dataset's archive, with scenes for photos."""

import hashlib
import io
import zipfile
from itertools import product

from raycap.downloads import GROCERY_ARCHIVE
from tests import tiny

FOLDERS = ("Fruit/Apple/Pink-Lady", "Fruit/Pear/Anjou", "Fruit/Melon/Galia-Melon", "Vegetables/Leek")


def serve(server, monkeypatch, each=5):
    places = product(("train", "test"), FOLDERS, range(each))
    names = [
        f"dataset/{split}/{folder}/{folder.split('/')[-1]}_{number}.jpg" for split, folder, number in places
    ]
    files = {name: scene.image for name, scene in zip(names, tiny.scenes(200)[100:], strict=False)}
    files |= {"LICENSE": b"MIT", "sample_images/natural/Leek.jpg": b""}
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, own in files.items():
            archive.writestr(f"GroceryStoreDataset-fc80/{name}", own)
    server.files[GROCERY_ARCHIVE] = content.getvalue()
    digest = hashlib.sha256(b"".join(name.encode() + files[name] for name in sorted(files)))
    monkeypatch.setattr("raycap.downloads.GROCERY_SHA256", digest.hexdigest())
