import pytest

from raycap.errors import InputError
from raycap.files import local_path, read_json, read_lines, read_text, writing


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_read_alike_in_each_encoding(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("café\u2028au lait\r\n\r\nthé\n".encode(encoding))
    assert list(read_lines(tmp_path / "a.txt")) == [(1, "café\u2028au lait"), (3, "thé")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Küçük bir köpek çimenlerde koşuyor, ağacın ışığı.", "cp1254"),
        ("Příliš žluťoučký kůň běží přes řeku.", "cp1250"),
        ("Собака бежит по траве.", "cp1251"),
        ("一个红色的球在草地上。", "gbk"),
        ("Un niño pequeño come piña.", "cp1252"),
        ("A dog’s “ball” in a café.", "cp1252"),
        ("A dog runs.\n" * 50_000 + "A café", "utf-8"),
    ],
    ids=["turkish", "czech", "russian", "chinese", "spanish", "english", "late accent"],
)
def test_a_code_page_gives_its_own_letters(tmp_path, text, encoding):
    (tmp_path / "a.csv").write_bytes(f"image,caption\na.jpg,{text}\n".encode(encoding))
    assert read_text(tmp_path / "a.csv") == f"image,caption\na.jpg,{text}\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[1,\n]", "comma follows"), ("// mine\n[]", "no comments"), ("```json\n[]", "fence"), ("", "empty")],
)
def test_a_usual_slip_in_json_is_named(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_json(tmp_path / "a.json")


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
