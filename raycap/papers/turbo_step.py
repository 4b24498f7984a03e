"""One step of the closed loop (Huang et al. 2018, section 3), in which both models learn.

I* is a photo and S* its reference caption. Î is a drawing, and Ŝ a caption that the model writes.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raycap.engine.loop import Learner, Logged, Step, descend
from raycap.engine.model import Context, Networks
from raycap.engine.settings import DecayedSchedule
from raycap.engine.stage import Source, Term
from raycap.methods.cross_entropy import cross_entropy
from raycap.methods.pseudo_labels import PseudoLabeller
from raycap.methods.self_critical import CaptionObjective
from raycap.methods.settings import PseudoLabelSettings
from raycap.papers.attngan import Adversarial
from raycap.papers.damsm import matching_loss
from raycap.papers.equations import Alpha, turbo_loss, unlabelled_loss
from raycap.papers.features import DrawingBatch, observer_of
from raycap.papers.judges import JudgeData, JudgedReranker, Judges, weigh_judges
from raycap.papers.settings import LoopSchedule, LoopSettings

_UPDATES_PER_STEP = 2
_DAMSM_LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class ClosedLoop(Term):
    """The paper's left and right steps, each of which updates both models."""

    kind = "closed loop"
    unlabelled: Source | None
    picks: PseudoLabelSettings
    judges: JudgeData | None
    """None where no photo gets a pseudo-label."""
    objective: CaptionObjective
    settings: LoopSettings
    schedule: LoopSchedule
    gan: Adversarial
    opened: Literal["reward", "supervised"] | None = None
    """The control where no photo is unlabelled: the same updates, with nothing passing between the models."""

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source, self.unlabelled) if self.unlabelled else (self.source,)

    def without(self, source_name: str) -> "ClosedLoop":
        if self.unlabelled and source_name == self.unlabelled.name:
            needs_judges = self.settings.picks_for_captioned
            judges = self.judges.without_unlabelled() if self.judges and needs_judges else None
            return replace(self, unlabelled=None, judges=judges)
        return self

    def bind(self, context: Context, networks: Networks) -> "TurboStep":
        return TurboStep(self, context, networks)


class TurboStep(Step):
    def __init__(self, term: ClosedLoop, context: Context, networks: Networks) -> None:
        self.term = term
        self.settings = term.settings
        self.context = context
        self.networks = networks
        self.captioner = Learner.with_cosine_decay(networks.captioner, term.schedule, _UPDATES_PER_STEP)
        self.gan = term.gan.bind(context, networks)
        # The generator has learnt to read DAMSM's text side, so that must stay as it is.
        networks.damsm.eval().text.requires_grad_(False)
        networks.damsm.image.requires_grad_(True)
        damsm_schedule = DecayedSchedule(
            steps=term.schedule.steps, batch_size=term.schedule.batch_size, learning_rate=_DAMSM_LEARNING_RATE
        )
        self.damsm = Learner.with_cosine_decay(networks.damsm.image, damsm_schedule)
        self.learners = {"captioner": self.captioner, "damsm": self.damsm} | {
            f"gan.{name}": self.gan.learners[name] for name in self.gan.learners
        }
        self.measure_captions = term.objective.bind(context, networks.captioner)
        self.observe = observer_of(context)
        self.alpha = Alpha(term.settings.alpha)
        self.pseudo_label = _pseudo_labeller(term, context, networks)

    def __call__(self, *batches: DrawingBatch) -> Logged:
        """Takes the captioned photos, and perhaps the unlabelled ones."""
        captioned = batches[0]
        if self.term.opened:
            left = self.apart(captioned, captioned.small_features)
            right = self.apart(captioned, captioned.features)
            matching = self.match([captioned], [captioned.captions])
        else:
            if not self.pseudo_label:  # no caption for the unlabelled photos could be trusted
                batches = batches[:1]
            pseudo_labels = self.pseudo_labels(batches)
            left = self.left(captioned)
            right = self.right(batches, pseudo_labels)
            matching = self.match(batches, [captioned.captions, *pseudo_labels[1:]])
        return _prefixed("left", left) | _prefixed("right", right) | matching

    def pseudo_labels(self, batches: Sequence[DrawingBatch]) -> list[Tensor]:
        """For each batch (photos, kept, length) ids, the best first. Written captions may stand in."""
        captioned, *unlabelled = batches
        if not self.pseudo_label:
            return [captioned.captions]
        with self.context.autocast():
            of_captioned = (
                self.pseudo_label(captioned) if self.settings.picks_for_captioned else captioned.captions
            )
            return [of_captioned, *map(self.pseudo_label, unlabelled)]

    def left(self, batch: DrawingBatch) -> Logged:
        """S* → Î → Ŝ. Every term reaches the generator through the frozen networks."""
        with self.context.autocast():
            text, drawing = self.gan.draw(batch.captions[:, 0])
            view = self.observe(drawing.pictures[-1])
            alpha = self.alpha(self.context, self.networks, batch, drawing.pictures[-1], view).mean()
            seen = {"drawing": view.pooled, "shrunk": batch.small_features, "photo": batch.features}
            captions = self.measure_captions(seen[self.settings.left_sees], batch.captions, batch.references)
        loss = turbo_loss(alpha, captions, self.settings.beta1, self.settings.beta2)
        of_gan = self.gan.update(batch.small_pictures, text, drawing, view.regions, loss, self.captioner)
        return {"loss": loss, "alpha": alpha, **captions.logged, **of_gan}

    def right(self, batches: Sequence[DrawingBatch], pseudo_labels: Sequence[Tensor]) -> Logged:
        """I* → Ŝ → Î, and for unlabelled photos on → S̃.

        Each photo's best pseudo-label is drawn, for as many unlabelled photos as there are captioned ones.
        """
        captioned, *unlabelled = batches
        count = captioned.photos
        with self.context.autocast():
            drawn_ids = pad_sequence(
                [row for ids in pseudo_labels for row in ids[:count, 0]], batch_first=True
            )
            text, drawing = self.gan.draw(drawn_ids)
            view = self.observe(drawing.pictures[-1])
            drawn_photos = _first_of_each(batches, count)
            distances = self.alpha(self.context, self.networks, drawn_photos, drawing.pictures[-1], view)
            alphas = [
                self._reaching_the_captioner(of_batch.mean(), batch, ids)
                for of_batch, batch, ids in zip(distances.split(count), batches, pseudo_labels, strict=True)
            ]

            captions = self.measure_captions(captioned.features, captioned.captions, captioned.references)
            loss = turbo_loss(alphas[0], captions, self.settings.beta1, self.settings.beta2)
            logged = {"alpha": alphas[0], **captions.logged}

            if unlabelled:  # the captioner should find a drawing's own sentence again
                sentences = drawn_ids[count:]
                references = [[self.context.tokenizer.decode(ids)] for ids in sentences.tolist()]
                cycle = self.measure_captions(view.pooled[count:].detach(), sentences[:, None], references)
                loss = loss + unlabelled_loss(alphas[1], cycle, self.settings.beta1)
                logged |= _prefixed("unlabelled", {"alpha": alphas[1], **cycle.logged})

        of_gan = self.gan.update(
            drawn_photos.small_pictures, text, drawing, view.regions, loss, self.captioner
        )
        return {"loss": loss, **logged, **of_gan}

    def apart(self, batch: DrawingBatch, features: Tensor) -> Logged:
        """Each model learns by itself. The reward needs no loop, so only the paper's control lacks it."""
        with self.context.autocast():
            captions = self.measure_captions(features, batch.captions, batch.references)
        loss = captions.caption_loss
        if self.term.opened == "reward":
            loss = turbo_loss(0.0, captions, self.settings.beta1, self.settings.beta2)
        descend(loss, self.captioner)
        return {"loss": loss, **captions.logged, **self.gan(batch)}

    def match(self, batches: Sequence[DrawingBatch], captions: Sequence[Tensor]) -> Logged:
        """DAMSM's image side learns from each photo and its first caption, be that written or picked."""
        damsm = self.networks.damsm
        ids = pad_sequence([row for of_batch in captions for row in of_batch[:, 0]], batch_first=True)
        regions = torch.cat([batch.small_regions for batch in batches])
        damsm.image.train()
        with self.context.autocast():
            losses = matching_loss(damsm.image(regions), damsm.text(ids), self.term.gan.matching)
        damsm.image.eval()
        descend(losses.word + losses.sentence, self.damsm)
        return losses._asdict()

    def _reaching_the_captioner(self, alpha: Tensor, batch: DrawingBatch, pseudo_labels: Tensor) -> Tensor:
        """Alpha keeps its value, and gains the gradient of the cross-entropy on the pseudo-labels."""
        on_pseudo_labels = cross_entropy(self.networks.captioner, batch.features, pseudo_labels)
        return alpha + on_pseudo_labels - on_pseudo_labels.detach()


def _pseudo_labeller(term: ClosedLoop, context: Context, networks: Networks) -> PseudoLabeller | None:
    """None if no judge knows more than the captioner.

    A step is made before a checkpoint is restored, so this always has the networks as pre-training left them.
    Later in the loop the captioner is too sure of itself to propose the captions that would correct it.
    """
    if not term.judges:
        return None
    judges = Judges(term.judges, context, networks)
    weights = weigh_judges(judges, deepcopy(networks.captioner).eval())
    networks.judges.set(weights, measured_photos=term.judges.held_out)
    if not weights:
        return None
    return PseudoLabeller(term.picks, JudgedReranker(judges, weights), context, networks)


def _first_of_each(batches: Sequence[DrawingBatch], count: int) -> DrawingBatch:
    """A batch with the small pictures of the first photos of each, and with what alpha needs of them."""
    return replace(
        batches[0],
        small_pictures=torch.cat([batch.small_pictures[:count] for batch in batches]),
        small_regions=torch.cat([batch.small_regions[:count] for batch in batches]),
        small_log_posterior=torch.cat([batch.small_log_posterior[:count] for batch in batches]),
    )


def _prefixed(prefix: str, logged: Logged) -> Logged:
    return {f"{prefix}/{name}": value for name, value in logged.items()}
