"""A server on loopback with stand-ins for the published data sets. Their photos are scenes."""

import hashlib
import io
import json
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product

from raycap.downloads import COCO_ARCHIVES, GROCERY_ARCHIVE
from tests import tiny

FOLDERS = ("Fruit/Apple/Pink-Lady", "Fruit/Pear/Anjou", "Fruit/Melon/Galia-Melon", "Vegetables/Leek")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path[1:]
        if name not in server.files:
            return self.send_error(404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.ranges else 0
        server.asked.append((name, start))
        body = server.files[name][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hashlib.md5(server.files[name]).hexdigest()}"')
        self.send_header("x-amz-request-id", "1")
        self.end_headers()
        self.wfile.write(server.faults.pop(name, bytes)(body))

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.asked, server.ranges = {}, {}, [], True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def serve_coco(server, folder, monkeypatch, extra=None):
    root, sums = tiny.write_coco(folder / "original", train=90), {}
    for name, inner in zip(COCO_ARCHIVES[2017], ("annotations", "val2017", "train2017"), strict=True):
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for file in (root / inner).iterdir():
                archive.write(file, file.relative_to(root))
            if extra:
                archive.writestr(extra, "")
        server.files[name], sums[name] = content.getvalue(), hashlib.md5(content.getvalue()).hexdigest()
    monkeypatch.setitem(COCO_ARCHIVES, 2017, sums)


def serve_groceries(server, monkeypatch):
    places = product(("train", "test"), FOLDERS, range(5))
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


def serve_open_images(server):
    header, photo = "ImageID,Source,LabelName,Confidence\n", tiny.scenes(4)[0].image
    tree = {"LabelName": "/m/b", "Subcategory": [{"LabelName": "/m/o"}]}
    texts = {
        "v5/class-descriptions-boxable.csv": "/m/a,Apple\n/m/b,Bird\n/m/o,Owl\n",
        "2018_04/bbox_labels_600_hierarchy.json": json.dumps(tree),
        "v5/train-annotations-human-imagelabels-boxable.csv": header
        + "01,v,/m/o,1\n02,v,/m/b,0\n03,v,/m/a,1\n04,v,/m/b,1\n",
        "v5/validation-annotations-human-imagelabels-boxable.csv": header + "05,v,/m/b,1\n",
    }
    server.files |= {name: text.encode() for name, text in texts.items()}
    server.files |= dict.fromkeys(
        ["train/01.jpg", "train/02.jpg", "train/03.jpg", "validation/05.jpg"], photo
    )
