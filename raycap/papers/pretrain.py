"""A captioner alone: cross-entropy, then self-critical training."""

from raycap.engine.job import Job
from raycap.engine.loader import Loader
from raycap.engine.stage import Corpus, Source, Stage
from raycap.errors import Say
from raycap.methods.finetune import xe_stage
from raycap.methods.selfcritical import Rewarding, SelfCritical
from raycap.methods.settings import RewardSettings
from raycap.papers.reading import Reading
from raycap.papers.settings import PretrainSettings
from raycap.papers.validation import captioned_corpus


def pretrain(settings: PretrainSettings, corpus: Corpus) -> list[Stage]:
    xe = xe_stage(settings, corpus, compared=True)
    rewarding = Rewarding(settings.part(RewardSettings), corpus.captioned, settings.baseline == "greedy")
    term = SelfCritical(Source("captioned", corpus.captioned, settings.scst.batch_size), rewarding)
    return [xe, Stage("scst", corpus, settings.scst, [term], after=(xe,), compared=True)]


def pretrain_job(reading: Reading, say: Say) -> Job:
    def stages(loader: Loader) -> list[Stage]:
        store = loader.features((photos := table.captioned("train")) + table.captioned("val"))
        return pretrain(reading.settings, captioned_corpus(table, loader, store, photos))

    table = reading.table
    return reading.job("pretrain", stages, result="scst", control="xe")
