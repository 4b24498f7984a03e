"""Real networks and real rows, at sizes that take milliseconds."""

import json
from functools import cache

import torch

from raycap.data.scenes import draw_scenes
from raycap.data.shards import SCHEMA, write_shard, write_table
from raycap.engine.context import Context, Networks
from raycap.engine.stage import Corpus
from raycap.engine.stage_run import make_step
from raycap.evaluation.validation import Validation
from raycap.models.lstm import LSTMCaptioner
from raycap.models.settings import CaptionerSettings
from raycap.models.word_table import WordTable
from raycap.recipes.ps3 import ps3
from raycap.recipes.request import Request
from raycap.recipes.settings import PS3Settings, TurboSettings
from raycap.recipes.turbo import semi_supervised, small_view, turbo
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import Vocabulary
from raycap.training.features import Extractor, FeatureRecipe

CPU = torch.device("cpu")
OPTIONS = {
    "preset": "smoke",
    "precision": "float32",
    "backbone.name": "test_convnext.r160_in1k",
    "backbone.size": 32,
    "backbone.pretrained": False,
    "judging.judge": "test_resnet.r160_in1k",
    "judging.size": 32,
    "captioner.embedding": 8,
    "captioner.hidden": 12,
    "text_encoder.width": 8,
    "drawing.size": 16,
    "drawing.width": 4,
    "drawing.discriminator_width": 4,
    "search.max_words": 10,
}


def captioner(words, channels=6, sharpness=3.0):
    """Its output layer is scaled up, so that its captions differ clearly in probability."""
    settings = CaptionerSettings(embedding=5, hidden=7, dropout=0, feature_dropout=0)
    model = LSTMCaptioner(settings, words, channels)
    model.output.weight.data *= sharpness
    return model


@cache
def scenes(count):
    return draw_scenes(count).records


def settings(options=None, base=OPTIONS):
    return Request(base | (options or {})).resolve(TurboSettings)


def features(settings):
    return FeatureRecipe(backbone=settings.backbone, precision=settings.precision, small=small_view(settings))


def corpus(folder, settings, train=4, val=2):
    """Feature shards of a few scenes."""
    extract, shards = Extractor(features(settings), CPU), []
    records = scenes(train + val)
    for name, part in (("train", records[:train]), ("val", records[train : train + val])):
        shard, _ = write_shard(folder / f"{name}.parquet", part)
        write_table(shard.path, extract(shard.read(SCHEMA.names)))
        shards.append((shard,))
    vocabulary = Vocabulary.from_captions((tokenize(text) for r in records for text in r.captions), 1)
    return Corpus(shards[0], Validation(shards[1], is_scenes=True), WordTable(vocabulary, {}))


def context(folder, settings, device=CPU, **sizes):
    return Context(settings, corpus(folder, settings, **sizes), device)


def stages(settings, corpus):
    if isinstance(settings, PS3Settings):
        return ps3(settings, corpus)
    return (semi_supervised if corpus.unlabelled else turbo)(settings, corpus)


def stage(name, context):
    return next(stage for stage in stages(context.settings, context.corpus) if stage.name == name)


def networks(context):
    """As the loop starts with them: DAMSM is frozen."""
    built = Networks()
    for name in ("captioner", "damsm", "gan"):
        built.add_module(name, context.build(name))
    built.damsm.requires_grad_(False).eval()
    return built.to(context.device)


def rows(corpus):
    small = ["small_features", "small_regions", "small_log_posterior", "small_pixels"]
    return corpus.captioned[0].read(["id", "captions", "features", *small])


def step(name, context, networks):
    return make_step(stage(name, context), context, networks)


def write_coco(root, train=8, val=3, year=2017):
    """Scenes in COCO's layout, with ids from 0."""
    (root / "annotations").mkdir(parents=True)
    numbered = list(enumerate(scenes(train + val)))
    for split, part in (("train", numbered[:train]), ("val", numbered[train : train + val])):
        (root / f"{split}{year}").mkdir()
        for number, record in part:
            (root / f"{split}{year}" / f"{number}.jpg").write_bytes(record.image)
        document = {
            "images": [{"id": number, "file_name": f"{number}.jpg"} for number, _ in part],
            "annotations": [
                {"image_id": n, "caption": text} for n, record in part for text in record.captions
            ],
        }
        (root / "annotations" / f"captions_{split}{year}.json").write_text(json.dumps(document))
    return root


def write_archive(root):
    """As a user has them: 20 photos with a table of captions, 12 in label folders, and 6 with neither."""
    records = scenes(60)
    folders = ["captioned"] * 20 + ["labelled/Shiba_Inu", "labelled/zebra"] * 6 + ["bare"] * 6
    for folder, record in zip(folders, records, strict=False):
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder / f"{record.id}.jpg").write_bytes(record.image)
    rows = [f'{record.id}.jpg,"{text}"\n' for record in records[:20] for text in record.captions]
    (root / "captioned/captions.csv").write_text("".join(["image,caption\n", *rows]))
    return root
