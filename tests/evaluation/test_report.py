from dataclasses import replace

import raycap
from raycap.decoding.settings import SearchSettings
from raycap.evaluation.report import examples, report_page
from raycap.evaluation.summary import meaning_of, summary
from raycap.evaluation.truth import Truth
from raycap.models.backbone import Backbone
from raycap.models.folder import ModelConfig
from raycap.models.settings import BackboneSettings, CaptionerSettings
from raycap.models.trained import TrainedModel, build_captioner
from raycap.text.vocabulary import Vocabulary
from tests import tiny


def test_the_report_ranks_photos_and_keeps_text_as_text(tmp_path):
    own = BackboneSettings(name="test_convnext.r160_in1k", size=64, pretrained=False, grid=2)
    sizes = CaptionerSettings(kind="updown", embedding=4, hidden=4, attention=4)
    config = ModelConfig(backbone=own, captioner=sizes, search=SearchSettings(), precision="float32")
    backbone = Backbone(own.name, False)
    model = TrainedModel(config, Vocabulary("ab"), backbone, build_captioner(sizes, 4, backbone.channels))
    texts = {"<script>": "a <b>dog</b>", 'it\'s "x"': "two red birds fly", "{{ 7 * 7 }}": "one cat"}
    records = [replace(tiny.scenes(1)[0], id=name, captions=(text,)) for name, text in texts.items()]
    said = dict(zip(texts, ("", "two red birds fly", "one owl"), strict=True))
    shown = examples("ours", {"ours": said}, Truth.of(records, {}), records, model)
    assert [[example.id for example in group] for group in shown.values()] == [
        ['it\'s "x"'],
        ["{{ 7 * 7 }}"],
        ["<script>"],
    ]
    page = report_page("<i>", {"ours": {"CIDEr": 0.5}}, {("xe", "cross_entropy"): {1: 9.0, 2: 5.0}}, shown)
    assert "&lt;script&gt;" in page and "{{ 7 * 7 }}" in page and page.count('alt="Where it looks') == 3
    assert not any(tag in page for tag in ("<script", "<b>", "<i>", "http://"))


def test_the_summary_tells_gibberish_from_good_captions():
    scenes = tiny.scenes(60)[:60]
    truth = Truth.of(scenes, {})
    good, bad = (
        " ".join(summary("Ours", truth, {one.id: say(one) for one in scenes}))
        for say in (lambda one: one.captions[1], lambda one: "zebra of of")
    )
    assert good.startswith("Ours captioned 60 photos.") and "That beats one caption for all" in good
    assert "CIDEr is 0.00. That is no better than one caption" in bad
    theirs = raycap.score(
        {one.id: one.captions[0] for one in scenes}, {one.id: one.captions[1:] for one in scenes}
    )
    assert f"One reference scores {theirs['CIDEr']:.2f} against the others" in good
    assert all(map(meaning_of, truth.scores({one.id: "a" for one in scenes}).values))
