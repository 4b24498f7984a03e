import json
import shutil

import pytest

import raycap
from raycap.cli import main
from raycap.data.results import encoded, write_results
from raycap.files import write_json
from tests.data.layouts import coco, write

REFERENCES = {
    "images": [{"id": "42", "file_name": "dog.jpg"}, {"id": 7, "file_name": "cat.jpg"}],
    "annotations": [
        {"image_id": "42", "caption": "A dog runs."},
        {"image_id": 7, "caption": "One cat sits."},
    ],
}


def score(folder, *ids):
    texts = ["a dog runs", "one cat sits"]
    results = [{"image_id": key, "caption": text} for key, text in zip(ids, texts, strict=True)]
    for name, value in (("results", results), ("references", REFERENCES)):
        (folder / name).write_text(json.dumps(value))
    main(["score", str(folder / "results"), str(folder / "references"), "--json", "--no-java"])


@pytest.mark.parametrize("ids", [(42, "7"), ("dog.jpg", "cat.jpg")])
def test_ids_match_as_numbers_text_or_file_names(tmp_path, capsys, ids):
    score(tmp_path, *ids)
    assert json.loads(capsys.readouterr().out)["ROUGE_L"] == 1


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ((42, "42"), "second caption for image 42"),
        ((42, "dog.jpg"), "second caption"),
        ((42, 8), "image 8 has no"),
    ],
)
def test_a_doubled_or_unknown_id_is_named(tmp_path, ids, message):
    with pytest.raises(SystemExit, match=message):
        score(tmp_path, *ids)


@pytest.mark.long
def test_the_published_example_gets_the_published_figures(real_data, capsys):
    files = ("captions_val2014_fakecap_results.json", "fakecap_references.json")
    main(["score", *(str(real_data / "results" / name) for name in files), "--json"])
    scores = {name: round(value, 3) for name, value in json.loads(capsys.readouterr().out).items()}
    published = {
        "Bleu_1": 0.579,
        "Bleu_2": 0.404,
        "Bleu_3": 0.279,
        "Bleu_4": 0.191,
        "ROUGE_L": 0.396,
        "CIDEr": 0.6,
    }
    published |= {"METEOR": 0.195} if shutil.which("java") else {}
    published |= {"SPICE": 0.133} if "SPICE" in scores else {}
    assert scores == published


def test_nocaps_is_scored_by_domain_and_python_gives_the_same(tmp_path, capsys):
    references = {"0": ["a dog runs"], "1": ["a cat sits"], "2": ["two men talk"]}
    captions = {"0": "a dog runs", "1": "a bird", "2": "two men talk"}
    images = [{"id": n, "domain": name} for n, name in enumerate(("in-domain", "out-domain", "in-domain"))]
    annotations = [{"image_id": int(key), "caption": text} for key, (text,) in references.items()]
    write_json(tmp_path / "nocaps.json", {"images": images, "annotations": annotations})
    write_results(tmp_path / "results.json", captions)
    command = ["score", str(tmp_path / "results.json"), str(tmp_path / "nocaps.json"), "--json", "--no-java"]
    main(command)
    scores = json.loads(capsys.readouterr().out)
    assert scores["ROUGE_L_in-domain"] == 1 and scores["ROUGE_L_out-domain"] < 0.5
    assert raycap.score(captions, references).items() <= scores.items()
    write_json(tmp_path / "nocaps.json", {"images": images})
    with pytest.raises(SystemExit, match="lists images without captions"):
        main(command)


TRUTH = {
    "a.jpg": "A red fox naps in the snow.",
    "b.jpg": "One old owl blinks twice.",
    "c.jpg": "Two ants carry it.",
}
MODEL = {"a.jpg": "A red fox runs.", "b.jpg": "Soup in a bowl.", "c.jpg": "Two ants carry it off."}


def table(folder, name, **columns):
    """Each column gives a cell for each photo. A `.json` gets a list of rows."""
    rows = [{column: cells[photo] for column, cells in columns.items()} for photo in TRUTH]
    (folder / name).write_bytes(
        json.dumps(rows).encode() if name.endswith(".json") else encoded(rows, ".csv")
    )
    return str(folder / name)


PHOTOS = {name: name for name in TRUTH}
ONE_REFERENCE_EACH = {name: [text] for name, text in TRUTH.items()}
MODELS_SCORES = raycap.score(MODEL, ONE_REFERENCE_EACH)


def printed(capsys, *arguments):
    main(["score", *arguments, "--json", "--no-java"])
    output = capsys.readouterr()
    return json.loads(output.out), output.err


@pytest.mark.parametrize("name", ["out.csv", "out.json"])
@pytest.mark.parametrize(
    ("truth", "model"),
    [
        ("answer", "prediction"),
        ("caption", "generated_caption"),
        ("caption", "pred"),
        ("answer", "response"),
        ("text", "model_output"),
        ("ground_truth", "caption"),
    ],
)
def test_the_models_column_is_scored_and_not_the_truth_beside_it(tmp_path, capsys, name, truth, model):
    results = table(tmp_path, name, image_id=PHOTOS, **{truth: TRUTH, model: MODEL})
    references = table(tmp_path, "references.csv", image=PHOTOS, caption=TRUTH)
    assert printed(capsys, results, references)[0] == printed(capsys, results, results)[0] == MODELS_SCORES


@pytest.mark.parametrize("name", ["out.csv", "out.json"])
def test_references_are_not_scored_against_themselves_beside_a_column_of_any_name(tmp_path, capsys, name):
    results = table(tmp_path, name, image_id=PHOTOS, caption=TRUTH, blip=MODEL)
    references = table(tmp_path, "references.csv", image=PHOTOS, caption=TRUTH)
    with pytest.raises(SystemExit, match=r"references themselves.*blip.*--results-caption-column"):
        printed(capsys, results, references)
    for option in ("--results-caption-column", "--caption-column"):
        scores, notes = printed(capsys, results, references, option, "blip")
        assert scores == MODELS_SCORES and "captions in blip" in notes
    assert "references word for word" in printed(capsys, references, references)[1]


def test_a_caption_column_that_both_files_have_names_the_references(tmp_path, capsys):
    both = table(tmp_path, "both.csv", image=PHOTOS, caption=MODEL, curator=TRUTH)
    assert printed(capsys, both, both, "--caption-column", "curator")[0] == MODELS_SCORES


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"pred": MODEL, "prediction": MODEL}, [], "each of pred, prediction may hold"),
        ({"caption": MODEL}, ["--results-caption-column", "blip"], "has no column 'blip'"),
        ({"caption": MODEL}, ["--caption-column", "blip"], "references are no table"),
    ],
)
def test_an_unclear_or_absent_column_is_refused(tmp_path, capsys, columns, options, message):
    write_json(tmp_path / "coco.json", coco(TRUTH))
    with pytest.raises(SystemExit, match=message):
        printed(
            capsys, table(tmp_path, "out.csv", image=PHOTOS, **columns), str(tmp_path / "coco.json"), *options
        )


@pytest.mark.parametrize("option", ["--photo-column", "--results-photo-column"])
def test_an_option_names_the_results_photo_column(tmp_path, capsys, option):
    write_json(tmp_path / "coco.json", coco(TRUTH))
    by_number = table(tmp_path, "n.json", question_id=dict(zip(TRUTH, (1, 2, 3), strict=True)), text=MODEL)
    with pytest.raises(SystemExit, match="--photo-column"):
        printed(capsys, by_number, str(tmp_path / "coco.json"))
    assert printed(capsys, by_number, str(tmp_path / "coco.json"), option, "question_id")[0] == MODELS_SCORES

    by_stem = table(tmp_path, "s.csv", question_id={name: name[0] for name in TRUTH}, text=MODEL)
    folder = write(tmp_path / "set", " ".join(TRUTH))
    for references in (table(folder, "t.csv", image=PHOTOS, caption=TRUTH), str(folder)):
        assert printed(capsys, by_stem, references, option, "question_id")[0] == MODELS_SCORES


@pytest.mark.parametrize(
    "form",
    [
        "<start> {} <end>",
        "</s><s>{}</s><pad><pad>",
        "startseq {} endseq",
        "[CLS] {} [SEP]",
        "{}<|im_end|> a a",
    ],
)
def test_a_tokenizers_marks_change_no_score(tmp_path, capsys, form):
    marked = {name: form.format(text) for name, text in MODEL.items()}
    references = {name: form.format(text) for name, text in TRUTH.items()}
    results = table(tmp_path, "out.csv", image=PHOTOS, caption=marked)
    scores, notes = printed(capsys, results, table(tmp_path, "r.csv", image=PHOTOS, caption=references))
    assert scores == MODELS_SCORES and "left out of 3 captions" in notes
    with pytest.warns(UserWarning, match="marks"):
        assert raycap.score(marked, ONE_REFERENCE_EACH) == MODELS_SCORES
