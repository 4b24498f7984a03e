"""`raycap train`, from its plan to its report, on scenes in a user's folders."""

import json
import re
import shutil

import pytest
import torch

import raycap
from raycap.cli import main
from raycap.data.shards import column
from raycap.engine.request import Request
from raycap.errors import InputError
from raycap.files import read_json
from raycap.lstm import settings as lstm_settings
from raycap.methods.sizes import Sizes
from raycap.models.trained import TrainedModel
from raycap.models.weights import peek_state, read_tensors
from raycap.runs.events import Progress
from raycap.text.phrases import holds
from raycap.text.tokenizer import tokenize
from raycap.train import make_plan
from raycap.vlm import settings as vlm_settings
from tests import local, tiny, tiny_bases
from tests.train_jobs import SMALL, kinds, on_base, trained

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    tiny.write_archive(folder)
    tiny_bases.write_base(folder / "base")
    return folder


@pytest.fixture(scope="module")
def small(photos):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYCAP_HOME", str(photos / "home"))
        return local.run("train", SMALL | kinds(photos), photos / "small")


@pytest.fixture(scope="module")
def adapted(photos):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYCAP_HOME", str(photos / "home"))
        return local.run("train", on_base(photos) | kinds(photos), photos / "adapted")


def test_one_run_uses_all_three_kinds_and_the_report_says_what_each_added(small):
    assert trained(small) == [
        *("xe", "ps3", "scst", "picks_1", "final", "no_unlabelled_picks_1", "no_unlabelled"),
        *("baseline_ps3", "baseline_scst", "baseline_picks_1", "baseline"),
    ]
    sources = {stage.name: {source.name for source in stage.sources} for stage in small.experiment.stages}
    assert sources["final"] == {"captioned", "labelled", "unlabelled"}
    assert sources["no_unlabelled"] == {"captioned", "labelled"}
    assert sources["baseline"] == sources["baseline_ps3"] == {"captioned"}
    page = (small.folder / "report.html").read_text().partition("<h2>")[0]
    assert all(text in page for text in ("18 captioned photos", "10 labelled photos", "6 unlabelled photos"))
    assert "95% interval" in page and "rests on 2 photos" in page
    assert all("F1" in small.scores[name] for name in ("baseline", "final"))


def test_a_completion_may_not_hold_another_labels_phrase(small):
    labels = small.experiment.stage("ps3").terms[-1].completer.labels
    zebra, dog = (labels.automaton(labels.draw_in_order([label])) for label in ("zebra", "shiba inu"))
    assert zebra.accepts(["a", "zebra"]) and not zebra.accepts(["a", "zebra", "shiba", "inu"])
    assert dog.accepts(["a", "shiba", "inu"])


def test_the_users_model_is_there_before_any_control_trains_and_no_control_skips_them(photos, tmp_path):
    def listen(event):
        if isinstance(event, Progress) and event.stage == "baseline":
            seen.append(TrainedModel.load(tmp_path / "run"))

    seen, options = [], SMALL | {"data": kinds(photos)["data"], "unlabelled": kinds(photos)["unlabelled"]}
    alone = local.run("train", options | {"no_control": True}, tmp_path / "run")
    assert list(alone.scores) == ["look_up", "final"] and "No control shows" in alone.text
    again = local.run("train", options, tmp_path / "run", listen=listen)
    assert trained(again) == ["baseline_picks_1", "baseline"] and seen


def test_inspect_prints_the_plan_that_train_prints(photos, capsys):
    options = [f"--{name}={path}" for name, (path,) in kinds(photos).items()]
    main(["inspect", *options, "--base=none"])
    plan = capsys.readouterr().out.partition("The plan of `raycap train`:\n")[2]
    lines = []
    with pytest.raises(KeyboardInterrupt):
        local.plan_job(
            "train", Request(kinds(photos) | {"base": "none"}), lambda text: (lines.append(text), interrupt())
        )
    assert lines[0].endswith(plan.strip()) and 'Shiba_Inu (6): "shiba inu"' in plan and "Time:" in plan


def test_the_plan_says_why_it_sets_more_aside_than_the_datas_own_validation_photos(photos, tmp_path):
    shutil.copytree(photos / "labelled", tmp_path / "train")
    shutil.copytree(photos / "bare", tmp_path / "val/zebra")
    lines = make_plan(Request({"labelled": [str(tmp_path)]})).lines()
    assert "7 labelled photos are set aside" in lines[-3] and "1 of them come from `train`" in lines[-2]


def interrupt():
    raise KeyboardInterrupt


def test_going_on_keeps_the_validation_photos_and_the_weights_and_learns_new_words(photos, small, tmp_path):
    more = shutil.copytree(photos / "captioned", tmp_path / "more")
    with (more / "captions.csv").open("a") as file:
        for number, record in enumerate(tiny.scenes(120)[60:100]):
            (more / f"new-{number}.jpg").write_bytes(record.image)
            file.write(f"new-{number}.jpg,A lighthouse at dawn.\n")
    options = {
        "preset": "smoke",
        "precision": "float32",
        "max_images": None,
        "data": str(more),
        "start": str(small.folder),
    }
    result = local.run("train", options, tmp_path / "run")
    before, after = (read_json(run / "split.json") for run in (small.folder, tmp_path / "run"))
    assert before["references"].keys() <= after["references"].keys()
    assert not set(before["trained_on"]) & after["references"].keys()
    old, new = TrainedModel.load(small.folder), TrainedModel.load(tmp_path / "run")
    assert new.config.words[: len(old.config.words)] == old.config.words
    assert "lighthouse" in new.config.words
    assert new.config.names == old.config.names and new.config.base_name is None
    first = read_tensors(result.plan.stages["xe"].checkpoints.folder / "xe.safetensors", "captioner")[
        "output.weight"
    ]
    assert torch.cosine_similarity(first.flatten(), old.captioner.output.weight.flatten(), dim=0) > 0.9
    with pytest.raises(InputError, match="its base is none"):
        local.plan_job("train", Request(options | {"base": str(photos / "base")}))


def test_compare_and_evaluate_give_the_runs_own_scores(photos, small, tmp_path, capsys):
    main(["compare", str(small.folder), "--resamples=10"])
    assert f"{small.scores['final']['CIDEr']:.3f}" in capsys.readouterr().out
    aside = shutil.copytree(photos / "captioned", tmp_path / "aside")
    for name in read_json(small.folder / "split.json")["trained_on"]:
        (aside / name).unlink(missing_ok=True)
    main(
        [
            "evaluate",
            str(small.folder),
            str(aside),
            f"--out={tmp_path / 'a'}",
            "--controls",
            "--max-skipped=1",
        ]
    )
    scores = read_json(tmp_path / "a/metrics.json")
    assert {name: scores[name]["CIDEr"] for name in ("baseline", "final")} == pytest.approx(
        {name: small.scores[name]["CIDEr"] for name in ("baseline", "final")}
    )
    printed = capsys.readouterr().out
    assert "learnt from" not in printed
    assert "Some may have chosen its weights" in printed
    main(["evaluate", str(small.folder / "model"), str(photos / "labelled"), f"--out={tmp_path / 'a'}"])
    assert {label: row["photos"] for label, row in read_json(tmp_path / "a/mentions/final.json").items()} == {
        "shiba inu": 6,
        "zebra": 6,
    }
    printed = capsys.readouterr().out
    assert "The model learnt from 10 of these photos" in printed
    assert "Its run validated on 2 of these photos" in printed
    assert "12 photos, from all splits" in printed and "set aside" not in printed
    top, _, rest = (tmp_path / "a/report.html").read_text().partition("<h2>")
    assert "The model learnt from 10 of these photos" in top and "model captioned 12 photos" in top
    assert "F1 rests on 12 photos" in top and "Labels are the names of the sub-folders" in rest
    with pytest.raises(SystemExit, match="is there already"):
        main(["evaluate", str(small.folder), str(photos / "labelled"), f"--out={photos / 'captioned'}"])


def test_labels_beside_captions_teach_the_tagger_and_a_run_stores_the_adapter_alone(adapted):
    assert list(adapted.scores)[:5] == ["look_up", "zero_shot", "baseline", "no_unlabelled", "final"]
    assert trained(adapted) == ["xe"] and raycap.load(adapted.folder).tagger
    for file in [adapted.folder / "model/weights.safetensors", *adapted.folder.glob("checkpoints/*")]:
        assert all(".lora_" in name for name in read_tensors(file, "captioner"))


def test_a_base_needs_no_caption_and_goes_on_from_a_run(photos, adapted, tmp_path):
    labels = on_base(photos) | {"labelled": str(photos / "labelled")}
    alone = local.run("train", labels, tmp_path / "alone")
    assert trained(alone) == ["final", "complete"]
    files = alone.folder.glob("completions/final/round-1/*.jsonl")
    lines = [line for file in files for line in map(json.loads, file.read_text().splitlines())]
    sound = [line for line in lines if line["caption"]]
    assert len(lines) == 10 and sound and all(line["mention"] in line["caption"].lower() for line in sound)
    assert alone.scores["baseline"] == alone.scores["zero_shot"] and "CIDEr" not in alone.scores["final"]
    del labels["base"]
    later = local.run("train", labels | {"start": str(adapted.folder)}, tmp_path / "later")
    start, baseline = (
        read_tensors(folder / "weights.safetensors", "captioner")
        for folder in (adapted.folder / "model", tmp_path / "later/model-baseline")
    )
    torch.testing.assert_close(baseline, start)
    assert set(column(later.experiment.validation.labelled, "id")) == set(
        column(adapted.experiment.validation.labelled, "id")
    )
    with pytest.raises(InputError, match="the small captioner needs captions"):
        local.plan_job("train", Request(labels | {"base": "none"}))


def test_a_base_resumes_to_the_unbroken_adapter(photos, tmp_path, monkeypatch):
    def stop(event):
        if isinstance(event, Progress) and (event.stage, event.step) == ("xe", 3):
            raise KeyboardInterrupt

    options = on_base(photos) | kinds(photos) | {"no_control": True}
    with pytest.raises(KeyboardInterrupt):
        local.run("train", options, tmp_path / "broken", listen=stop)
    resumed = local.run("train", options, tmp_path / "broken")
    monkeypatch.setenv("RAYCAP_HOME", str(tmp_path / "other"))
    whole = local.run("train", options, tmp_path / "whole")
    assert resumed.plan.stages["xe"].saved.step == 2

    def losses(result):
        return [
            terms["cross_entropy"]
            for _, terms in peek_state(result.plan.stages["xe"].weights)["history"]
            if "cross_entropy" in terms
        ]

    assert losses(resumed) == losses(whole) and len(losses(whole)) == 4


@pytest.mark.parametrize(("job", "more"), [("pretrain", {"gamma": 0.5}), ("ps3", {"hold_out": "star"})])
def test_the_papers_jobs_take_a_base(photos, tmp_path, job, more):
    options = {
        name: value for name, value in on_base(photos).items() if name not in ("tagger", "max_validation")
    }
    result = local.run(job, options | more | {"max_images": 24}, tmp_path / "run")
    assert len(result.scores) == 2
    assert any(
        weight.any()
        for name, weight in read_tensors(tmp_path / "run/model/weights.safetensors", "captioner").items()
        if "lora_B" in name
    )


@pytest.mark.parametrize("model", ["small", "adapted"])
def test_tags_from_folders_or_a_table_are_in_each_photos_caption(photos, small, adapted, model, tmp_path):
    main(
        [
            "caption",
            str(photos / model),
            str(photos / "labelled"),
            "--tags=folders",
            f"--out={tmp_path / 'a.json'}",
        ]
    )
    rows = read_json(tmp_path / "a.json")
    assert len(rows) == 12
    for row in rows:
        assert row["image_id"].partition("/")[0].lower().replace("_", " ") in " ".join(
            tokenize(row["caption"])
        )
    first, second = (row["image_id"] for row in rows[:2])
    (tmp_path / "tags.csv").write_text(f'file,tags\n{first},"zebra, wall"\n{second},red\n')
    main(
        [
            "caption",
            str(photos / model),
            str(photos / "labelled"),
            f"--tags={tmp_path / 'tags.csv'}",
            f"--out={tmp_path / 'b.json'}",
        ]
    )
    texts = [row["caption"] for row in read_json(tmp_path / "b.json")]
    assert len(texts) == 12
    assert all(holds(texts[row], [tag, f"{tag}s"]) for row, tag in ((0, "zebra"), (0, "wall"), (1, "red")))
    (tmp_path / "tags.csv").write_text(f'file,tags\n{first},"zebra, wall, red, blue, green, star"\n')
    with pytest.raises(SystemExit, match="has 6 tags, and a caption can hold 5"):
        main(["caption", str(photos / model), str(photos / "labelled"), f"--tags={tmp_path / 'tags.csv'}"])


def test_a_base_as_it_is_takes_tags(photos):
    (text,) = raycap.load(photos / "base").caption(min(photos.glob("bare/*")), tags=["zebra", "wall"])
    assert holds(text, ["zebra", "zebras"]) and holds(text, ["wall", "walls"])


@pytest.mark.parametrize("recipe", [vlm_settings, lstm_settings], ids=["vlm", "lstm"])
def test_more_photos_get_more_steps_and_fewer_passes(recipe):
    plans = {photos: recipe.sized_settings(Sizes(photos)) for photos in (30, 1000, 6000, 118_000)}
    steps = [sized["xe.steps"] for sized in plans.values()]
    passes = [sized["xe.steps"] * sized["xe.batch_size"] / photos for photos, sized in plans.items()]
    assert steps == sorted(set(steps)) and passes[0] > passes[-1] > 1.9
    assert all(sized["xe.batch_size"] <= photos / 3 for photos, sized in plans.items())


@pytest.mark.parametrize(
    ("family", "is_batched"), [("qwen3_vl", True), ("florence2", True), ("gemma3", False)]
)
def test_another_family_learns_captions_and_names(photos, family, is_batched, tmp_path, monkeypatch):
    for module in ("loading", "spec"):
        monkeypatch.setattr(f"raycap.vlm.{module}.has_image_tokens", lambda base: is_batched)
    options = on_base(photos) | kinds(photos) | {"base": tiny_bases.write_base(tmp_path / "base", family)}
    result = local.run("train", options | {"no_control": True, "captions_per_image": 1}, tmp_path / "run")
    assert trained(result) == ["xe"]
    stored = {row["image_id"]: row["caption"] for row in read_json(result.folder / "captions/final.json")}
    files = [photos / "captioned" / name for name in stored]
    assert TrainedModel.load(result.folder).caption(files) == list(stored.values())
    main(["export", str(result.folder), str(out := tmp_path / "plain")])
    code = "".join(re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL))
    exec(code, found := {"folder": str(out), "photo": next(photos.glob("labelled/zebra/*"))})
    assert found["write"]("Go", "Zebras").startswith("Zebras") and isinstance(found["names"], list)
