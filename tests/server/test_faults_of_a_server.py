"""`raycap caption --server` against a server that fails in every way. No network is loaded."""

import csv
import itertools
import logging
import shutil
import threading
import time
from pathlib import Path

import pytest
from PIL import Image, ImageCms

from raycap.cli import main
from raycap.server import client
from tests import chat_server
from tests.chat_server import Reply, completion, error

KEY = "sk-secret-0123456789"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(client, "RETRIES", 1)
    monkeypatch.delenv("RAYCAP_SERVER_KEY", raising=False)
    write_photos(3)
    with chat_server.serving() as server:
        yield server


def write_photos(count):
    """Each is known by its width."""
    Path("photos").mkdir(exist_ok=True)
    for number in range(count):
        Image.new("RGB", (20 + number, 16), "teal").save(f"photos/{number:02d}.png")


def by_width(request):
    return f"Photo {request.photo.width - 20}."


def caption(server, *options, photos="photos"):
    main(["caption", "llava", photos, "--server", server.url, "--server-requests=1", *options])


def captions(server, *options):
    caption(server, "--out=out.csv", *options)
    rows = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    return [row["caption"] for row in rows]


def test_it_says_what_goes_where_before_the_first_request(server, capsys):
    said = []
    server.script = [lambda request: said.append(capsys.readouterr().err) or "A teal card."]
    caption(server)
    assert f"up to 3 photos to 127.0.0.1:{server.server_port}, without metadata, and no example" in said[0]
    assert [request.body["model"] for request in server.requests] == ["llava"] * 3


def test_a_photo_goes_upright_and_without_its_metadata_or_its_name(server):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x013B: "SECRET artist"})
    exif.get_ifd(0x8825)[0x001B] = b"SECRET place"
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    metadata = {"exif": exif, "comment": "SECRET comment", "xmp": b"<x>SECRET</x>", "icc_profile": profile}
    Image.new("RGB", (40, 20)).save("SECRET.jpg", **metadata)
    assert Path("SECRET.jpg").read_bytes().count(b"SECRET") == 4

    caption(server, photos="SECRET.jpg")
    (request,) = server.requests
    assert b"SECRET" not in request.files[0] and "SECRET" not in str(request.body)
    assert request.photo.size == (20, 40) and all(name.startswith("jfif") for name in request.photo.info)


def test_requests_run_side_by_side_within_the_limit_and_captions_keep_their_order(server):
    write_photos(12)
    together, waiting, most_waiting = threading.Barrier(3, timeout=20), set(), []

    def answer(request):
        waiting.add(request.photo.width)
        together.wait()
        time.sleep(0.01 * (request.photo.width % 3))
        most_waiting.append(len(waiting))
        waiting.remove(request.photo.width)
        return by_width(request)

    server.answer = answer
    assert captions(server, "--server-requests=3") == [f"Photo {number}." for number in range(12)]
    assert max(most_waiting) == 3


def test_a_rate_limit_is_waited_for_as_long_as_the_server_says(server):
    times = []
    limited = error(429)._replace(headers=[("Retry-After", "1")])
    server.script = [
        lambda _, reply=reply: times.append(time.monotonic()) or reply for reply in (limited, "A.")
    ]
    assert len(captions(server)) == 3 and times[1] - times[0] >= 1


@pytest.mark.parametrize("fault", [error(500), error(503), None, lambda _: time.sleep(2)])
def test_a_passing_fault_costs_no_photo(server, monkeypatch, fault):
    monkeypatch.setattr(client, "TIMEOUT", 1.5)
    server.script, server.answer = [fault], by_width
    assert captions(server) == ["Photo 0.", "Photo 1.", "Photo 2."]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (error(429, "Slow down"), r"answered 429 \(Slow down\); wait, or give fewer --server-requests"),
        (error(429, code="insufficient_quota"), "add to your credit"),
        (error(503), "answered 503"),
        (error(404, "No model llava"), r"\(No model llava\); check that the URL .* has llava"),
        (error(401), "put a key that may use llava into RAYCAP_SERVER_KEY"),
    ],
)
def test_a_lasting_fault_stops_it_and_no_answer_is_asked_for_again(server, fault, message):
    server.script, server.answer = [by_width], fault
    with pytest.raises(SystemExit, match=message):
        caption(server)

    server.requests.clear()
    server.answer = by_width
    assert captions(server) == ["Photo 0.", "Photo 1.", "Photo 2."] and len(server.requests) == 2


def test_a_server_that_never_answers_stops_it(server, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", 0.05)
    server.answer = lambda _: time.sleep(0.5)
    with pytest.raises(SystemExit, match="does not answer in time"):
        caption(server, photos="photos/00.png")


def test_answers_that_come_after_a_crash_are_kept_and_then_no_server_is_needed(server, monkeypatch):
    all_are_sent = threading.Barrier(3, timeout=20)

    def answer(request):
        all_are_sent.wait()
        time.sleep(0.2 * (request.photo.width > 20))
        return by_width(request)

    def crash(*_):
        raise KeyboardInterrupt

    server.answer = answer
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("raycap.cli.caption_output._row", crash)
        captions(server, "--server-requests=3")
    main(["cache", "--trim", "0"])
    server.shutdown()
    server.server_close()
    assert captions(server) == ["Photo 0.", "Photo 1.", "Photo 2."]


def test_copies_of_a_photo_are_paid_for_once_and_a_damaged_answer_again(server):
    shutil.copy("photos/00.png", "photos/00-copy.png")
    server.answer = lambda request: time.sleep(0.05) or by_width(request)
    assert len(captions(server, "--server-requests=4")) == 4 and len(server.requests) == 3

    min(Path("home/answers").rglob("*.json")).write_text('{"te')
    caption(server)
    assert len(server.requests) == 4


def test_a_failed_check_is_asked_for_again_with_the_reason_and_then_left_out(server, capsys):
    server.script = ["A cat.", "A dog.", "A cat and a dog.", "Two cats.", "Dogs."]
    assert captions(server, "--must=dog", "--never=cat") == ["A dog.", "Dogs."]
    first, second, *_ = server.requests
    assert 'Use the exact words "dog". Do not use the words "cat"' in first.instruction
    assert second.parts("text")[1] == "A cat."
    assert second.instruction.startswith('That caption lacks "dog" and must not have "cat".')
    assert '01.png: the model\'s caption lacks "dog" and must not have "cats"' in capsys.readouterr().err


@pytest.mark.parametrize(
    "refusal",
    [
        completion(None, refusal="Not this one."),
        completion("A teal", "content_filter"),
        error(400, code="content_policy_violation"),
        "I'm sorry, but I can't help with that.",
    ],
)
def test_a_refusal_is_no_caption_and_is_not_asked_for_again(server, refusal, capsys):
    server.script = [refusal]
    assert len(captions(server)) == 2
    assert "00.png: the model refused it" in capsys.readouterr().err
    caption(server)
    assert len(server.requests) == 3


def test_a_cut_answer_is_no_caption(server):
    server.script = [completion("A teal card on a table.", "length"), "A card."]
    assert captions(server)[0] == "A card." and "much too long" in server.requests[1].instruction


@pytest.mark.parametrize("thoughts", [None, "<think>It might be"])
def test_a_model_that_thinks_gets_more_tokens(server, thoughts):
    def answer(request):
        has_room = request.body["max_tokens"] > 1000
        return "<think>Teal?</think> A card." if has_room else completion(thoughts, "length")

    server.answer = answer
    assert captions(server) == ["A card."] * 3 and len(server.requests) == 4


def test_parameters_that_a_model_does_not_take_are_left_out(server):
    def answer(request):
        unknown = [name for name in ("max_tokens", "temperature") if name in request.body]
        return error(400, param=unknown[0]) if unknown else "A card."

    server.answer = answer
    assert captions(server) == ["A card."] * 3 and len(server.requests) == 5
    assert server.requests[-1].body["max_completion_tokens"]


@pytest.mark.parametrize(
    "fault", [error(400, "Too large"), Reply(200, "<html>"), Reply(200, {"choices": []})]
)
def test_a_rejected_photo_is_named_and_tried_by_the_next_command(server, fault, capsys):
    server.script = [fault]
    assert len(captions(server)) == 2 and "00.png: the server s" in capsys.readouterr().err
    assert len(captions(server)) == 3 and len(server.requests) == 4


def test_a_server_that_takes_no_photo_is_not_sent_the_whole_archive(server):
    write_photos(60)
    server.answer = error(400, "Text only")
    with pytest.raises(SystemExit, match=r"took none of the last 20 photos .*Text only"):
        caption(server)
    assert len(server.requests) < 30


def test_photos_follow_no_redirect_and_take_no_proxy_to_a_local_server(server, monkeypatch):
    with chat_server.serving() as elsewhere:
        for name in ("http_proxy", "HTTP_PROXY", "OPENAI_BASE_URL"):
            monkeypatch.setenv(name, elsewhere.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        server.answer = Reply(307, "", [("Location", f"{elsewhere.url}/chat/completions")])
        with pytest.raises(SystemExit, match="photos follow no redirect"):
            caption(server)
    assert server.requests and not elsewhere.requests


def test_the_key_goes_to_the_server_and_nowhere_else(server, monkeypatch, capsys, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("RAYCAP_SERVER_KEY", f"{KEY}\n")
    server.script = ["A card.", error(400, f"Bad {KEY}"), error(401, f"Wrong key {KEY}")]
    with pytest.raises(SystemExit, match="Wrong key KEY") as stop:
        caption(server, "--out=out.csv")
    assert server.requests[0].headers["Authorization"] == f"Bearer {KEY}"
    files = [file.read_text("latin-1") for file in Path().rglob("*") if file.is_file()]
    assert not [text for text in (*files, *capsys.readouterr(), caplog.text, str(stop.value)) if KEY in text]


def test_openais_key_is_for_openais_host_alone(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    caption(server)
    assert KEY not in str(server.requests[0].headers)
    assert client._key_for("api.openai.com") == KEY


def test_what_cannot_work_is_refused_before_any_photo_is_sent(server, monkeypatch):
    with_a_password = server.url.replace("//", f"//me:{KEY}@")
    for options, message in (
        (["--server=localhost:11434"], "--server is not the URL of an API"),
        ([f"--server={with_a_password}"], "put the key into RAYCAP_SERVER_KEY"),
        ([f"--server={server.url}?k={KEY}"], "put the key into RAYCAP_SERVER_KEY"),
        (["--server-requests=0"], "--server-requests should be greater"),
        (["--confidence"], "--confidence does not go with --server"),
        (["--must=dog", "--never=dog"], "contradicts"),
        (["--prompt=Taken in {place}."], r"--prompt names \{place\}"),
        (["--examples=photos"], "has no caption of a person's"),
    ):
        with pytest.raises(SystemExit, match=message) as stop:
            caption(server, *options)
        assert KEY not in str(stop.value)
    with pytest.raises(SystemExit, match="--examples is for a model on a --server"):
        main(["caption", "run", "photos", "--examples=photos"])

    server.listing = error(401)
    with pytest.raises(SystemExit, match="answered 401"):
        caption(server)
    server.shutdown()
    server.server_close()
    with pytest.raises(SystemExit, match="cannot be reached"):
        caption(server)
    monkeypatch.setenv("RAYCAP_SERVER_KEY", "a\nb")
    with pytest.raises(SystemExit, match="has a character that no key has"):
        caption(server)
    assert not server.requests


def test_sidecars_are_written_and_the_page_needs_no_confidence(server):
    server.answer = by_width
    caption(server, "--sidecars=txt", "--out=review.html")
    assert Path("photos/02.txt").read_text().strip() == "Photo 2."
    assert "Photo 2." in Path("review.html").read_text()


def test_a_table_is_filled_with_its_facts_in_the_prompt(server):
    rows = ["image,brand,alt", "photos/00.png,Acme {x},", "photos/01.png,Zed,Mine.", "photos/02.png,,"]
    Path("shop.csv").write_text("\n".join(rows) + "\n")
    server.answer = by_width
    caption(server, "--fill=alt", "--prompt=Describe it. It is by {brand}.", photos="shop.csv")
    assert [request.text for request in server.requests] == [
        "Describe it. It is by Acme {x}.",
        "Describe it.",
    ]
    assert [line.split(",")[2] for line in Path("shop.csv").read_text().splitlines()[1:]] == [
        "Photo 0.",
        "Mine.",
        "Photo 2.",
    ]


def test_a_template_keeps_its_form_and_its_limit(server):
    rows = (f"{number:02d}.png,{colour}\n" for number, colour in enumerate(["red", "blue", "x" * 40]))
    Path("photos/facts.csv").write_text("".join(itertools.chain(["image,colour\n"], rows)))
    server.script = ["Red shoes with white laces.", "very long laces and a sole of crepe", "a buckle"]
    options = "--facts=photos/facts.csv", "--template={colour} shoes with {*}.", "--max-characters=40"
    assert captions(server, *options) == ["Red shoes with white laces.", "Blue shoes with a buckle."]
    assert "Red shoes with ___." in server.requests[0].text and len(server.requests) == 3
