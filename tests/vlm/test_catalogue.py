"""Attributes, templates and limits, with the real SigLIP 2 and a tiny base."""

import csv
import re

import mlflow.pyfunc
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import raycap
from raycap.cli import main
from raycap.engine.request import Request
from raycap.errors import InputError
from raycap.files import read_json
from raycap.runs.serving import as_mlflow_model
from raycap.text.facts import as_fact
from raycap.text.phrases import holds
from raycap.train import make_plan
from tests import local, tiny_bases
from tests.train_jobs import trained

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*length limit")]
COLOURS = {"Red": (200, 20, 20), "Green": (20, 160, 20), "Blue": (20, 20, 200)}


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Six of its 18 rows have a caption."""
    folder = tmp_path_factory.mktemp("catalogue")
    (photos := folder / "photos").mkdir()
    rows = [("image", "caption", "colour", "sku")]
    for number, colour in enumerate([*COLOURS] * 7):
        shade = tuple(value + 2 * number for value in COLOURS[colour])
        Image.new("RGB", (64, 64), shade).save((photos if number < 18 else folder) / f"{number}.png")
        rows.append((f"{number}.png", f"A {colour.lower()} card on a wall." * (number < 6), colour, number))
    write_table(photos / "table.csv", rows[:19])

    options = {"data": str(photos), "base": tiny_bases.write_base(folder / "base"), "attributes": "colour"}
    options |= {"preset": "smoke", "no_control": True, "search.max_words": 12, "max_characters": 60}
    result = local.train_noting_prompts(options, folder)
    result.options, result.new = options, [folder / f"{number}.png" for number in (18, 19, 20)]
    return result


@pytest.fixture(scope="module")
def model(run):
    return raycap.load(run.folder)


def test_an_attribute_is_learnt_from_every_row_and_stated_as_the_captions_do(run, model):
    assert "colour has 3 values on 18 photos" in run.text
    assert any(prompt.endswith("Colour: red.") for prompt in run.asked)
    for colour, caption in zip(COLOURS, model.caption(run.new), strict=True):
        assert [other for other in COLOURS if holds(caption, [other])] == [colour]
        assert colour.lower() in caption or caption.startswith(colour)
        assert len(caption) <= 60


def test_a_filled_cell_wins_and_an_unsure_one_is_left_out(run, model, monkeypatch):
    (caption,) = model.caption(run.new[0], facts={"colour": "Blue"}, template="[{colour} ]card")
    assert caption == "Blue card"
    monkeypatch.setitem(model.attribute_tagger._buffers, "thresholds", model.attribute_tagger.thresholds + 1)
    assert model.caption(run.new[0], template="[{colour} ]card") == ["card"]
    assert not holds(model.caption(run.new[0])[0], COLOURS)


cells = st.text(st.sampled_from("{}[]*\"'\\<>|#.,1 aZßя青😀"), max_size=8) | st.sampled_from(
    ["{*}", "<image>"]
)


@settings(max_examples=25)
@given(first=cells, second=cells, room=st.integers(20, 40), has_two_gaps=st.booleans())
def test_every_caption_has_its_templates_form_within_its_limit(run, model, first, second, room, has_two_gaps):
    template = "[{a}: ]a {colour} thing with {*}[ ({b})]" + " and {*}." * has_two_gaps
    (photo,) = encoded_once(model, run.new[0])
    first, second = as_fact(first, ""), as_fact(second, "")
    limit = len(f"{first}: a red thing with  ({second}) and .") + room
    generation = model.generation_config(template=template, max_characters=limit)
    (caption,) = model.caption_each([("photo", photo._replace(facts=("", first, second)))], generation)

    opening = f"(?i:{re.escape(first)}): " if first else ""
    ending = (re.escape(f" ({second})") if second else "") + r" and .*\w.*\." * has_two_gaps
    assert re.fullmatch(rf"{opening}a red thing with .*\w.*{ending}", caption.text, re.DOTALL), caption
    assert len(caption.text) <= limit


def encoded_once(model, file, cache={}):  # noqa: B006
    if file not in cache:
        cache[file] = model.encode([Image.open(file)])
    return cache[file]


def test_values_that_leave_no_room_are_refused_and_nothing_is_cut(run, model):
    with pytest.raises(InputError, match="leave no caption within the template and the limit"):
        model.caption(run.new[0], template="A very long opening, {colour}, with {*}", max_characters=20)


def test_the_command_python_and_serving_agree(run, model, tmp_path):
    template, files = "{colour} card {sku}: {*}.", list(map(str, run.new))
    table = write_table(
        tmp_path / "t.csv", [("image", "colour", "sku"), *((file.name, "", "007") for file in run.new)]
    )
    command = ["caption", str(run.folder), *files, f"--template={template}", "--max-characters=40"]
    with pytest.raises(SystemExit, match=r"names \{sku\}, which the model does not know"):
        main(command)
    main([*command, f"--facts={table}", f"--out={tmp_path / 'a.json'}"])
    captions = [row["caption"] for row in read_json(tmp_path / "a.json")]
    assert [caption.partition(":")[0] for caption in captions] == [f"{colour} card 007" for colour in COLOURS]

    how, facts = {"template": template, "max_characters": 40}, [{"sku": "007"}] * 3
    assert model.caption(files, facts=facts, **how) == captions
    with as_mlflow_model(run.folder / "model") as folder:
        frame = pd.DataFrame({"image": [file.read_bytes() for file in run.new], "facts": facts})
        assert (
            mlflow.pyfunc.load_model(str(folder)).predict(frame, params=how)["caption"].tolist() == captions
        )


@pytest.mark.long
def test_attributes_need_no_caption_and_a_template_is_stored_and_handed_on(run, tmp_path):
    options = run.options | {"caption_column": "none", "template": "A {colour} card."}
    result = local.run("train", options, tmp_path / "first")
    expected = [f"A {colour} card." for colour in COLOURS]
    assert not trained(result) and raycap.load(tmp_path / "first").caption(run.new) == expected

    more = write_table(tmp_path / "more.csv", [("image", "caption"), (run.new[0], "A Red card.")])
    later = {"start": str(tmp_path / "first"), "data": str(more), "preset": "smoke", "no_control": True}
    local.run("train", later, tmp_path / "second")
    assert raycap.load(tmp_path / "second").caption(run.new) == expected


@pytest.mark.parametrize(("column", "problem"), [("sku", "18 different values"), ("size", "no photo has it")])
def test_a_column_that_is_no_attribute_is_refused(run, column, problem):
    assert problem in make_plan(Request(run.options | {"attributes": column})).problem
