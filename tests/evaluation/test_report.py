from dataclasses import replace

from raycap.data.shards import SCHEMA, write_shard, write_table
from raycap.decoding.settings import SearchSettings
from raycap.evaluation.examples import examples
from raycap.evaluation.report import report_page
from raycap.evaluation.validation import Validation
from raycap.models.backbone import Backbone
from raycap.models.settings import BackboneSettings, CaptionerSettings
from raycap.models.trained import ModelConfig, TrainedModel, build_captioner
from raycap.text.vocabulary import Vocabulary
from raycap.training.features import Extractor, FeatureRecipe
from tests import tiny


def test_the_report_ranks_photos_and_keeps_text_as_text(tmp_path):
    own = BackboneSettings(name="test_convnext.r160_in1k", size=64, pretrained=False, grid=2)
    sizes = CaptionerSettings(kind="updown", embedding=4, hidden=4, attention=4)
    blueprint = ModelConfig(backbone=own, captioner=sizes, search=SearchSettings(), precision="float32")
    backbone = Backbone(own.name, False)
    model = TrainedModel(blueprint, Vocabulary("ab"), backbone, build_captioner(sizes, 4, backbone.channels))
    texts = {"<script>": "a <b>dog</b>", 'it\'s "x"': "two red birds fly", "{{ 7 * 7 }}": "one cat"}
    records = [replace(tiny.scenes(1)[0], id=name, captions=(text,)) for name, text in texts.items()]
    photos, _ = write_shard(tmp_path / "photos", records)
    features = replace(photos, path=tmp_path / "features")
    extract = Extractor(FeatureRecipe(backbone=own, precision="float32"), tiny.CPU)
    write_table(features.path, extract(photos.read(SCHEMA.names)))

    said = dict(zip(texts, ("", "two red birds fly", "one owl"), strict=True))
    model.save(tmp_path / "model")
    shown = examples(tmp_path / "model", "ours", {"ours": said}, Validation((features,), photos=(photos,)))
    assert [[example.id for example in group] for group in shown.values()] == [
        ['it\'s "x"'],
        ["{{ 7 * 7 }}"],
        ["<script>"],
    ]
    page = report_page("<i>", {"ours": {"CIDEr": 0.5}}, {("xe", "cross_entropy"): {1: 9.0, 2: 5.0}}, shown)
    assert "&lt;script&gt;" in page and "{{ 7 * 7 }}" in page and page.count('alt="Where it looks') == 3
    assert not any(tag in page for tag in ("<script", "<b>", "<i>", "http://"))
