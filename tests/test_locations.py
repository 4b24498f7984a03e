"""A store behind a URI, played by a local folder that counts requests and can fail."""

import io

import pyarrow as pa
import pyarrow.fs
import pytest
import tenacity

from raycap import locations
from raycap.cli import main
from raycap.data.images import open_image
from raycap.data.shards import read_table, write_table
from raycap.errors import InputError
from raycap.locations import StorageError, location, without_secrets
from raycap.models.weights import load_weights, peek_state, save_weights
from tests.data.layouts import karpathy, read, write

TIMEOUT = "AWS Error NETWORK_CONNECTION during HeadObject operation: curlCode: 28, Timeout was reached"


class Store:
    def __init__(self):
        self.requests, self.faults = 0, []

    def __getattr__(self, name):
        def request(*arguments):
            self.requests += 1
            if self.faults and (fault := self.faults.pop(0)):
                raise OSError(fault)
            return getattr(pyarrow.fs.LocalFileSystem(), name)(*arguments)

        return request


@pytest.fixture
def store(tmp_path, monkeypatch):
    store = Store()
    monkeypatch.setattr(locations, "_file_system", lambda root, query: (store, str(tmp_path)))
    monkeypatch.setattr(locations, "_WAIT", tenacity.wait_none())
    monkeypatch.setattr(locations, "_stores_that_answered", set())
    return store


def write_karpathy(root, count):
    captions = {f"{number}.jpg": "A fox" for number in range(count)}
    write(root, " ".join(f"images/{name}" for name in captions), {"dataset_x.json": karpathy(captions)})


def test_karpathy_data_takes_as_many_requests_whatever_its_size(tmp_path, store):
    requests = []
    for count in (3, 30):
        write_karpathy(tmp_path / str(count), count)
        store.requests = 0
        assert len(read(f"s3://bucket/{count}").records) == count
        requests.append(store.requests)
    assert requests[0] == requests[1]


def test_a_timeout_at_every_other_request_changes_nothing(tmp_path, store):
    write_karpathy(tmp_path / "data", 3)
    expected = read("s3://bucket/data")
    store.faults = [TIMEOUT, None] * 1000
    assert read("s3://bucket/data") == expected


def test_a_store_that_stays_silent_is_not_called_bad_input(tmp_path, store):
    write_karpathy(tmp_path / "data", 1)
    store.faults = [TIMEOUT] * 1000
    for work in (
        lambda: read("s3://bucket/data"),
        lambda: open_image(location("s3://bucket/data/images/0.jpg")),
    ):
        with pytest.raises(StorageError, match="did not answer in 4 tries") as caught:
            work()
        assert not isinstance(caught.value, InputError)


def test_a_store_that_has_answered_is_waited_for_through_an_outage(tmp_path, store):
    (tmp_path / "a").write_bytes(b"whole")
    file = location("s3://bucket/a")
    assert file.exists()
    store.faults = [TIMEOUT] * 20
    assert file.read_bytes() == b"whole"
    store.faults = [TIMEOUT] * 1000
    with pytest.raises(StorageError, match="did not answer in 24 tries"):
        file.read_bytes()


class BreaksOff(io.BytesIO):
    def read(self, *_):
        raise OSError(TIMEOUT)


@pytest.mark.parametrize(
    ("name", "read", "expected"),
    [
        ("a.parquet", lambda file: read_table(file, ["id"]).to_pydict(), {"id": [1]}),
        ("a.safetensors", peek_state, {"step": 1}),
        ("a.safetensors", lambda file: load_weights(file, {}), {"step": 1}),
    ],
)
def test_a_file_that_breaks_off_after_it_was_opened_is_read_again(tmp_path, store, name, read, expected):
    write_table(tmp_path / "a.parquet", pa.table({"id": [1]}))
    save_weights(tmp_path / "a.safetensors", {}, {"step": 1})
    files = [BreaksOff(bytes(100)), io.BytesIO((tmp_path / name).read_bytes())]
    store.open_input_file = lambda path: files.pop(0)
    assert read(location(f"s3://bucket/{name}")) == expected and not files


def test_a_refusal_is_not_tried_again(store):
    store.faults = ["AWS Error ACCESS_DENIED during HeadObject operation"] * 9
    with pytest.raises(InputError, match="credentials"):
        read("s3://bucket/data")
    assert store.requests == 1


@pytest.mark.parametrize(
    "uri",
    [
        "s3://AKIA:hunter2@bucket/a",
        "s3://AKIA:hun/hunter2@bucket/a",
        "abfs://box@me.dfs.core.windows.net/a?sv=2024&sig=hunter2",
        "hdfs://host:8020/a?password=hunter2",
        "s3://bucket/a?X-Amz-Signature=hunter2",
        "s3://bucket/a?region=x&secret_key=hunter2",
    ],
)
def test_a_secret_in_a_uri_is_refused_and_never_shown(uri, capsys):
    for command in (["inspect", uri], ["caption", "model", uri], ["train", "--out", uri]):
        with pytest.raises(SystemExit, match="holds a secret") as stop:
            main(command)
        assert "hunter2" not in f"{stop.value}{capsys.readouterr()}"
    assert "hunter2" not in without_secrets(f"MLflow at {uri} failed")


@pytest.mark.parametrize("uri", ["hdfs://host:8020/a@2x.jpg", "s3://b/12:30/a@2x.jpg", "s3://b/a?region=x"])
def test_other_uris_hold_none(uri):
    assert str(location(uri)) == uri
