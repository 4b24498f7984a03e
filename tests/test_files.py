import pytest

from raycap.errors import InputError
from raycap.files import local_path, read_lines, writing


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_read_alike_in_each_encoding(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("café\u2028au lait\r\n\r\nthé\n".encode(encoding))
    assert list(read_lines(tmp_path / "a.txt")) == [(1, "café\u2028au lait"), (3, "thé")]


def test_a_failed_write_leaves_the_old_folder_and_nothing_else(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/old").touch()
    with pytest.raises(ZeroDivisionError), writing(tmp_path / "model") as scratch:
        scratch.mkdir()
        (scratch / "new").write_text(str(1 / 0))
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "old"]

    with writing(tmp_path / "model") as scratch:
        scratch.mkdir()
        (scratch / "new").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "new"]


def test_a_uri_is_not_taken_for_a_folder_name():
    with pytest.raises(InputError, match="s3://bucket/coco"):
        local_path("s3://bucket/coco")
