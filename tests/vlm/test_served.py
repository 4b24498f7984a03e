"""A served model with the user's captions, names and attributes, and as a teacher."""

import csv
import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

import raycap
from raycap.cli import main
from raycap.engine.request import Request
from raycap.errors import InputError
from tests import chat_server, local, tiny_bases
from tests.train_jobs import trained

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*length limit")]
COLOURS = {"red": (200, 20, 20), "green": (20, 160, 20), "blue": (20, 20, 200)}
NAMES = {"red": "Rubin", "green": "Smaragd", "blue": "Saphir"}
CAPTIONS = {"red": "Rubin on a wall, painted by Erna Huber in 1962.", "green": "Smaragd on a lawn."}
KEY = "sk-secret-0123456789"


def write_card(path, colour, number):
    """Its stripe keeps it from being a near copy of the others, and is thin, so that the colour is clear."""
    card = Image.new("RGB", (64, 64), COLOURS[colour])
    stripe = 4 + 4 * number
    card.paste("white", (0, 0, 64, stripe) if number % 2 else (0, 0, stripe, 64))
    path.parent.mkdir(exist_ok=True)
    card.save(path)


def colour_of(picture):
    red, green, blue = picture.getpixel((60, 60))
    return max(zip((red, green, blue), COLOURS, strict=True))[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`photos` has 3 labelled cards of each colour, and a caption for one red and one green."""
    folder = tmp_path_factory.mktemp("served")
    rows = [("image", "caption", "label", "colour")]
    for colour in COLOURS:
        write_card(folder / f"new/{colour}.png", colour, 3)
        for number in range(3):
            write_card(folder / f"photos/{colour}{number}.png", colour, number)
            caption = "" if number else CAPTIONS.get(colour, "")
            rows.append((f"{colour}{number}.png", caption, NAMES[colour], colour))
    with (folder / "photos/table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    tiny_bases.write_base(folder / "base")
    tiny_bases.write_tagger(folder / "siglip")
    return folder


@pytest.fixture
def server(folder, isolated, monkeypatch):
    monkeypatch.setenv("RAYCAP_HOME", str(folder / "home"))
    monkeypatch.chdir(folder)
    monkeypatch.setattr("raycap.cli.served.SIGLIP2", str(folder / "siglip"))
    with chat_server.serving() as server:
        yield server


def options(folder, server, **more):
    given = {"data": str(folder / "photos"), "base": str(folder / "base"), "label_column": "label"}
    given |= {"preset": "smoke", "search.max_words": 14, "learn_from": "org/big", "server": server.url}
    return given | {"tagger": str(folder / "siglip")} | more


@pytest.fixture(scope="module")
def pupil(folder):
    with pytest.MonkeyPatch.context() as patch, chat_server.serving() as server:
        patch.setenv("RAYCAP_HOME", str(folder / "home"))
        patch.setenv("RAYCAP_SERVER_KEY", KEY)
        given = options(folder, server, budget=4, attributes="colour", server_requests=1)
        server.script = [chat_server.obedient] * 3 + ["No name.", "Still none."]
        result = local.run("train", given, folder / "pupil")
    result.requests, result.options = server.requests, given
    return result


def caption(server, *more):
    main(["caption", "big", "new", "--server", server.url, "--server-requests=1", *more])
    return {colour_of(request.photo): request for request in server.requests}


def learnt(stage, source_name):
    (source,) = (source for source in stage.sources if source.name == source_name)
    return [row for shard in source.shards for row in shard.read(["id", "captions", "labels"]).to_pylist()]


def test_the_budget_is_spent_first_on_what_the_captions_leave_uncovered(pupil):
    assert "up to 4 photos to 127.0.0.1" in pupil.text and "2 of your 2 captions" in pupil.text
    assert len({request.files[-1] for request in pupil.requests}) == 4
    assert colour_of(pupil.requests[0].photo) == "blue" and '"Saphir"' in pupil.requests[0].instruction
    assert {request.body["model"] for request in pupil.requests} == {"org/big"}


def test_the_checked_captions_train_and_the_users_outweigh_them(pupil):
    final = pupil.experiment.stage("final")
    rows = learnt(final, "unlabelled")
    assert len({row["id"] for row in rows}) == 3 and 'lacks "' in pupil.text and "Left out" in pupil.text
    for row in rows:
        name = NAMES[Path(row["id"]).stem[:-1]]
        assert row["labels"] == [name.lower()] and name in row["captions"][0]

    model = raycap.load(pupil.folder)
    is_the_teachers = ["served" in text for text in model.config.prior.captions]
    assert is_the_teachers == [False] * 2 + [True] * 3
    best_votes = model.retriever.votes[:, 0]
    assert best_votes[2:].max() < best_votes[:2].mean() and len(model.retriever.photos) == 2
    assert "Saphir" in model.caption(pupil.folder.parent / "new/blue.png")[0]


def test_its_control_is_the_job_without_the_teacher(pupil):
    control = pupil.experiment.stage("no_unlabelled")
    assert [source.name for source in control.sources] == ["captioned"]
    assert not any("served" in text for text in control.model.config.prior.captions)
    assert {"final", "no_unlabelled"} <= set(trained(pupil))


def test_a_run_keeps_neither_the_key_nor_the_teachers_captions_as_the_users(pupil, folder):
    assert pupil.requests[0].headers["Authorization"] == f"Bearer {KEY}"
    assert not [file for file in folder.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
    assert "A served picture" not in (pupil.folder / "annotations.json").read_text()


def test_another_pupil_needs_no_server(pupil, folder, monkeypatch):
    monkeypatch.setenv("RAYCAP_HOME", str(folder / "home"))
    final, *_ = local.stages(local.plan_job("train", Request(pupil.options | {"xe.steps": 9})))
    assert learnt(final, "unlabelled") == learnt(pupil.experiment.stage("final"), "unlabelled")


def test_a_pupil_needs_no_caption_of_the_users(folder, server):
    given = options(folder, server, data=None, label_column="auto", unlabelled=str(folder / "new"))
    del given["search.max_words"]
    server.answer = (
        "One flat colour fills this card, but for a white stripe along its edge. "
        "Nothing else lies on it, and no shadow, fold or print breaks the surface anywhere."
    )
    result = local.run("train", given, folder / "from-nothing")
    assert result.model.config.search.max_words > result.model.tokenizer.count_tokens(server.answer) > 40
    assert len(learnt(result.experiment.stage("final"), "unlabelled")) == 3
    assert "no example caption" in result.text and raycap.load(result.folder).config.prior is None


def test_what_cannot_teach_is_refused_before_any_training(folder, server):
    for changes, message in (
        ({"learn_from": None}, "--server needs --learn-from"),
        ({"base": "none"}, "--server teaches a pretrained base"),
        ({"server": "http://me:secret@127.0.0.1/v1"}, "put the key into"),
    ):
        with pytest.raises(InputError, match=message):
            local.plan_job("train", Request(options(folder, server) | changes))


def test_a_run_gives_its_names_attributes_and_captions_without_their_particulars(pupil, server, capsys):
    server.script = ["Saphir beside Rubin, in blue."]
    requests = caption(server, "--examples", str(pupil.folder), "--out=with-run.csv")
    assert 'must not have "rubin"' in requests["blue"].instruction
    red = requests["red"]
    assert '"Rubin"' in red.instruction and len(red.files) == 3
    assert red.body["messages"][-2]["content"].startswith("Rubin on a wall")  # the nearest comes last
    assert "Erna" not in red.text and "1962" not in red.text

    rows = list(csv.DictReader(Path("with-run.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["names"], row["colour"]) for row in rows] == [(NAMES[key], key) for key in sorted(NAMES)]
    assert "2 of your 2 captions, and the pictures of 2" in capsys.readouterr().err


def test_a_server_that_takes_one_picture_gets_the_examples_as_text(server, capsys):
    server.answer = lambda request: "A card." if len(request.files) == 1 else chat_server.error(400, "One")
    Path("tags.csv").write_text("image,tags\nnew/green.png,card\n")
    requests = caption(server, "--examples=photos", "--tags=tags.csv")
    assert [len(request.files) for request in server.requests] == [3, 1, 1, 1]
    assert "on a lawn.\n\n" in requests["green"].text and '"card"' in requests["green"].text
    assert "now go without their pictures, since the server said: One" in capsys.readouterr().err


def test_choose_leaves_out_the_examples_and_sends_only_the_chosen(folder, server):
    model = ["--model=big", "--server", server.url, "--examples=photos", "--server-pictures=1"]
    main(["choose", "photos", "--count=2", "--out=next.csv", f"--tagger={folder}/siglip", *model])
    rows = list(csv.DictReader(Path("next.csv").read_text("utf-8-sig").splitlines()))
    assert rows[0]["image"].startswith("blue") and rows[1]["image"] not in ("red0.png", "green0.png")
    assert [row["draft"] for row in rows] == ["A served picture of something."] * 2
    assert [len(request.files) for request in server.requests] == [1, 1]


def test_the_commands_of_the_manual_run(folder, server, monkeypatch):
    local.without_ray(monkeypatch)
    Path("objects.csv").write_text("image,maker,caption\nnew/red.png,Ada,A card by Ada.\nnew/blue.png,Bo,\n")
    stand_ins = {"~/objects/": "", "~/archive": "new", "~/": "", "http://localhost:11434/v1": server.url}
    tiny = ["--tagger", str(folder / "siglip")]
    more = {
        "choose": tiny,
        "train": [*tiny, "--base", str(folder / "base"), "--preset=smoke", "--no-control"],
    }

    page = (Path(raycap.__file__).parents[1] / "docs/servers.md").read_text()
    for line in re.findall(r"^\$ raycap (.*)", page, re.MULTILINE):
        for old, new in stand_ins.items():
            line = line.replace(old, new)
        words = shlex.split(line)
        main([*words, *more.get(words[0], ())])
    assert "Bo,A served picture of Bo." in Path("objects.csv").read_text()
    assert all(Path(name).exists() for name in ("captions.csv", "next.html", "runs/pupil/model"))
