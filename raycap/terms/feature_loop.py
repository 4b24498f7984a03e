"""The loop without pixels: a caption is drawn as backbone features, and rewarded for matching its photo."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from raycap.engine.context import Context, Networks
from raycap.engine.stage import Source, Term
from raycap.objectives.batch import Batch
from raycap.objectives.teacher import Teacher, TeacherObjective
from raycap.text.tokenizer import tokenize
from raycap.training.loop import Loss


@dataclass(frozen=True)
class FeatureLoop(Term):
    """Without unlabelled photos it keeps its teacher, so a control differs in those photos alone."""

    unlabelled: Source | None = None
    decided_by = ("gamma", "samples", "teacher")

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source, self.unlabelled) if self.unlabelled else (self.source,)

    def without(self, source: str) -> Term | None:
        if self.unlabelled and source == self.unlabelled.name:
            return replace(self, unlabelled=None)
        return super().without(source)

    def bind(self, context: Context, networks: Networks) -> Callable[..., Loss]:
        plain, share = context.objective(networks.captioner), context.settings.teacher.share
        objective = TeacherObjective(plain, _teacher(context), share, _taught_words(context))

        def loss(batch: Batch, unlabelled: Batch | None = None) -> Loss:
            terms = objective(batch, unlabelled)
            return Loss(terms.caption_loss, terms.logged)

        return loss


def _teacher(context: Context) -> Teacher:
    settings, features, references = context.settings.teacher, [], list[list[list[str]]]()
    for shard in context.corpus.captioned:
        if room := settings.memory - len(references):
            rows = shard.read(["captions", "features"]).slice(0, room)
            features.append(context.collate.regions(rows, "features").mean(dim=1, keepdim=True))
            references += [list(map(tokenize, group)) for group in rows["captions"].to_pylist()]
    return Teacher(torch.cat(features), references, context.reward, settings.ridge)


def _taught_words(context: Context) -> torch.Tensor | None:
    """(vocab,): True for the last word of each new label."""
    labels, table = context.corpus.labels, context.corpus.words
    if not (labels and table):
        return None
    words = {tokenize(form)[-1] for label in context.corpus.unmentioned for form in labels.forms[label]}
    return torch.tensor([word in words for word in table.vocabulary.words], device=context.device)
