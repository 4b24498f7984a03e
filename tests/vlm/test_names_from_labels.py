"""Names from labels to captions, with the real SigLIP 2, real photos and a tiny base."""

import re
import shutil
from dataclasses import replace

import pytest
import torch

import raycap
from raycap.cli import main
from raycap.data.images import open_image
from raycap.decoding.caption_constraints import UNCONSTRAINED
from raycap.decoding.labels import LabelConstraints
from raycap.decoding.search import beam_search
from raycap.decoding.settings import LabelRule
from raycap.engine.request import Request
from raycap.errors import InputError
from raycap.files import read_json
from raycap.methods.completer import Completer
from raycap.methods.settings import CompletionSettings
from raycap.models.features import FEATURES, as_rows
from raycap.models.hub import SIGLIP2
from raycap.tagging.names import Name, Naming
from raycap.tagging.siglip import ImageEncoder, checked_tagger
from raycap.tagging.tagger import Example, Tagger, zero_shot_head
from raycap.text.labels import label_key
from raycap.text.phrases import holds
from raycap.train import make_plan
from raycap.vlm.completer import NamingCompleter
from raycap.vlm.settings import DEFAULT_BASE
from raycap.vlm.spec import VlmSpec
from tests import crops, local, tiny, tiny_bases
from tests.train_jobs import trained

pytestmark = pytest.mark.long
FIRST = {"Eileen_Collins": "Eileen Collins", "Falcon_9": "C++ (9)", "espresso": "青りんご"}
LATER = {"mackerel_tabby": "mackerel tabby", "Pompeii_coins": "AT&T"}
QUICK = {"preset": "smoke", "max_images": None, "no_control": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    crops.write_crops(folder / "demo")
    for part, names in (("first", FIRST), ("later", LATER)):
        for label, name in names.items():
            shutil.copytree(folder / "demo/train" / label, folder / part / name)
    (folder / "shown").mkdir()
    for label in folder.glob("demo/val/*"):
        shutil.copy(label / "0.jpg", folder / f"shown/{label.name}.jpg")
    options = {"base": tiny_bases.write_base(folder / "base"), "labelled": str(folder / "first")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYCAP_HOME", str(folder / "home"))
        options |= {
            "search.max_words": 14,
            "ps3.steps": 200,
            "ps3.learning_rate": 0.02,
            "precision": "float32",
        }
        local.run("train", QUICK | options, folder / "run")
    return folder


def rows_of(run, folder, out, *options):
    main(["caption", str(run), str(folder / "shown"), f"--out={out}", *options])
    return {row["image_id"].removesuffix(".jpg"): row for row in read_json(out)}


def check(rows, names):
    assert {label: row["names"] for label, row in rows.items() if row["names"]} == {
        label: [name] for label, name in names.items()
    }
    for label, name in names.items():
        written = f"{re.escape(name)}|{re.escape(name.capitalize())}"
        assert re.match(rf"(An? |The )?({written})", rows[label]["caption"])


def test_each_photo_gets_its_name_as_the_subject_and_others_get_none(folder, tmp_path):
    check(rows := rows_of(folder / "run", folder, tmp_path / "a.json", "--confidence"), FIRST)
    model, photo, row = raycap.load(folder / "run"), folder / "shown/espresso.jpg", rows["espresso"]
    assert model.confidence(photo, row["caption"]) == pytest.approx([row["confidence"]], abs=1e-3)
    (tagged,) = model.caption(photo, tags=["eileen collins", "Uppsala"])
    assert holds(tagged, ["Uppsala", "Uppsalas"]) and model.config.names_in(tagged) == ["Eileen Collins"]
    assert not model.config.names_in(model.caption(photo, never="青りんご")[0])


def test_a_name_is_learnt_so_that_no_constraint_is_needed_to_say_it(folder):
    """The tagger must offer the right name, and PS3 must have taught a random base to write it."""
    model = raycap.load(folder / "run")
    photos = model.encode([open_image(folder / f"shown/{label}.jpg") for label in FIRST])
    with_names_in_their_prompts = model.collate(photos, UNCONSTRAINED)
    greedy = model.config.search.model_copy(update={"beam_size": 1})

    @torch.no_grad()
    def said():
        found = beam_search(model.captioner.prefill(with_names_in_their_prompts), greedy)
        captions = map(model.captioner.tokenizer.text, found.ids.tolist())
        return [[name for name in FIRST.values() if name.lower() in text.lower()] for text in captions]

    assert said() == [[name] for name in FIRST.values()]
    with model.captioner.using_adapter(
        {name: 0 * weight for name, weight in model.captioner.state_dict().items()}
    ):
        assert said() == [[]] * 3


def test_more_names_need_no_earlier_photo_and_no_training(folder, tmp_path):
    options = {"start": str(folder / "run"), "labelled": str(folder / "later")}
    result = local.run("train", QUICK | options, tmp_path / "run")
    assert not trained(result)
    before, after = (raycap.load(run).captioner.state_dict() for run in (folder / "run", tmp_path / "run"))
    torch.testing.assert_close(after, before)
    check(rows_of(tmp_path / "run", folder, tmp_path / "a.json"), FIRST | LATER)


def test_a_list_of_names_needs_no_photo(folder, tmp_path):
    (names := tmp_path / "names.txt").write_text("tabby cat\nzebra\nEileen Collins\ntractor\n")
    rows = rows_of(folder / "run", folder, tmp_path / "a.json", f"--names={names}")
    check(rows, {"mackerel_tabby": "tabby cat", "Eileen_Collins": "Eileen Collins"})
    options = {"start": str(folder / "run"), "labelled": str(folder / "first"), "names": str(names)}
    assert make_plan(Request(options)).names.keys() >= {"tabby cat", "zebra", "青りんご"}
    small = {"base": "none", "labelled": options["labelled"], "names": str(names)}
    with pytest.raises(InputError, match="--names needs a pretrained base"):
        make_plan(Request(small))


def test_an_exports_own_code_gives_the_names(folder, tmp_path):
    main(["export", str(folder / "run"), str(tmp_path / "plain")])
    code = "".join(re.findall(r"```python\n(.*?)```", (tmp_path / "plain/README.md").read_text(), re.DOTALL))
    assert "raycap" not in code
    for label, names in (("Falcon_9", ["C++ (9)"]), ("Pompeii_coins", [])):
        exec(code, found := {"folder": str(tmp_path / "plain"), "photo": folder / f"shown/{label}.jpg"})
        assert found["names"] == names and found["caption"].startswith("".join(names))


def test_the_real_base_completes_labels_into_sound_captions(folder):
    model, naming = raycap.load(DEFAULT_BASE), raycap.load(folder / "run").config.naming
    image_tokens = model.encode_images([open_image(folder / f"shown/{label}.jpg") for label in FIRST])
    rows = as_rows({FEATURES: torch.stack(list(image_tokens)).half()})
    rows = rows.append_column("facts", [[[]] * len(FIRST)]).append_column("labels", [[[]] * len(FIRST)])

    forms = {key: name.phrases for key, name in naming.names.items()}
    labels = LabelConstraints(forms, frozenset(), LabelRule())
    draws = [labels.draw_all([label_key(name)], seed="") for name in FIRST.values()]
    spec = VlmSpec(model.config, 1, start=None, image_token_width=image_tokens[0].shape[-1]).with_config(
        search=model.config.search.model_copy(update={"max_words": 40})
    )
    settings = CompletionSettings(beam_size=2, min_words=0, block_repeats=False)

    with_naming = spec.with_config(naming=naming)
    with torch.no_grad():
        named = NamingCompleter(with_naming, labels, settings, seed=0).complete(model.captioner, rows, draws)
        (free,) = Completer(spec, labels, settings, seed=0).complete(model.captioner, rows[:1], draws[:1])
    pairs = zip(FIRST.values(), named, strict=True)
    assert sum(" ".join(words or ()).startswith(name) for name, words in pairs) >= 2
    assert holds(" ".join(free), ["Eileen Collins"])


def test_the_plan_shows_a_kind_from_a_folder_or_a_wording(folder, tmp_path):
    for label, path in (("espresso", "Pears/Conference"), ("Falcon_9", "Gala"), ("Pompeii_coins", "Kaiser")):
        shutil.copytree(folder / "demo/train" / label, tmp_path / "fruit" / path)
    (tmp_path / "wording.txt").write_text("Gala, Gala apples\n")
    options = {"labelled": str(tmp_path / "fruit"), "wording": str(tmp_path / "wording.txt")}
    lines = make_plan(Request(options)).lines()
    expected = 'Conference (6): "Conference", a kind of pear', 'Gala (6): "Gala apples", a kind of apple'
    assert {*expected, 'Kaiser (6): "Kaiser"'} <= set(map(str.strip, lines))


def test_the_plan_shows_the_case_the_number_and_the_kind_of_the_captions(folder, tmp_path):
    captions = {
        "Beef_Tomato": "A crate of beef tomatoes.",
        "Anjou": "Anjou pears in a box.",
        "Conference": "Conference pears on a shelf.",
    }
    for (name, caption), label in zip(captions.items(), FIRST, strict=True):
        shutil.copytree(folder / "demo/train" / label, tmp_path / name)
        (tmp_path / name / "0.txt").write_text(caption)
    plan = "\n".join(make_plan(Request({"data": str(tmp_path)})).lines())
    assert '"beef tomatoes"' in plan and '"Anjou", a kind of pear' in plan
    assert "a name stands where your captions have theirs" in plan


def test_the_plan_names_a_misfiled_copy_and_learns_no_name_from_it(folder, tmp_path):
    shutil.copytree(folder / "first", tmp_path / "first")
    shutil.copy(tmp_path / "first/Eileen Collins/0.jpg", tmp_path / "first/青りんご/misfiled.jpg")
    plan = make_plan(Request({"labelled": str(tmp_path / "first")}))
    assert any("is left out, since it is labelled Eileen Collins, 青りんご" in line for line in plan.lines())
    assert {len(photo.labels) for photo in plan.tagger_examples} == {1}


def test_relabelling_drops_the_old_name(folder, tmp_path):
    shutil.copytree(folder / "first/青りんご", tmp_path / "new/espresso")
    options = {"start": str(folder / "run"), "labelled": str(tmp_path / "new")}
    result = local.run("train", QUICK | options, tmp_path / "run")
    assert "No longer names, since all their photos have other labels now: 青りんご" in result.text
    check(rows_of(tmp_path / "run", folder, tmp_path / "a.json"), FIRST | {"espresso": "espresso"})


@pytest.mark.parametrize(("most_validation", "stages"), [(None, ["xe"]), (2, ["xe", "baseline"])])
def test_the_adapter_trains_again_for_a_control_only_if_photos_can_score_it(
    folder, tmp_path, most_validation, stages
):
    shutil.copytree(folder / "first/Eileen Collins", tmp_path / "captioned")
    for photo in list((tmp_path / "captioned").glob("*.jpg")):
        photo.with_suffix(".txt").write_text("Eileen Collins smiles at the camera.")
    options = {"base": str(folder / "base"), "data": str(tmp_path / "captioned")}
    options |= {"labelled": str(folder / "first"), "no_control": False, "max_validation": most_validation}
    assert trained(local.run("train", QUICK | options, tmp_path / "run")) == stages


def test_a_shorter_list_keeps_the_other_names_photos_as_counter_examples(real_data):
    def embeddings(split, name, count):
        files = sorted((real_data / "groceries" / split / name).iterdir())[:count]
        return encoder.embed([open_image(file) for file in files])

    siglip = checked_tagger(SIGLIP2)
    encoder = ImageEncoder(siglip, tiny.CPU)
    names = {label.lower(): Name(label=label, phrases=(label,)) for label in ("Anjou", "Conference")}
    naming = Naming(encoder=siglip, names=names)
    examples = [
        Example(embedding, (key,))
        for key, name in names.items()
        for embedding in embeddings("train", name.label, 6)
    ]
    tagger, naming = Tagger.fit(naming, zero_shot_head(siglip, names.values(), tiny.CPU), examples)
    model = raycap.load(DEFAULT_BASE)
    model = replace(
        model, config=model.config.model_copy(update={"naming": naming, "siglip": siglip}), tagger=tagger
    )

    shorter = model.with_names(["Anjou"])
    called_anjou = {
        label: sum(
            bool(prediction.names)
            for prediction in shorter.tagger.predict(embeddings("val", label, 5), shorter.config.naming)
        )
        for label in ("Anjou", "Conference")
    }
    assert called_anjou["Anjou"] >= 4 and called_anjou["Conference"] <= 1


def test_a_lists_texts_are_embedded_once(folder, monkeypatch):
    model = raycap.load(folder / "run")
    first = model.with_names(["zebra", "tractor"])
    monkeypatch.delattr("raycap.tagging.tagger.TextEncoder")
    torch.testing.assert_close(model.with_names(["zebra", "tractor"]).tagger.texts, first.tagger.texts)
