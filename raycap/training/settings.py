"""How long and how fast a stage trains."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raycap.decoding.settings import BeamSize
from raycap.settings import Settings


class Schedule(Settings):
    steps: PositiveInt
    """Batches to train on."""
    batch_size: PositiveInt
    """Images in a batch, over all workers; rounded up to a multiple of their number."""
    learning_rate: PositiveFloat
    """The peak learning rate."""


class DecayedSchedule(Schedule):
    weight_decay: NonNegativeFloat = 0.05
    """AdamW's weight decay."""


class LoopSchedule(DecayedSchedule):
    drawing_learning_rate: PositiveFloat = 2e-4
    """The generator's learning rate; `learning_rate` is the captioner's."""


class PickSchedule(DecayedSchedule):
    rounds: Annotated[int, Field(ge=1, le=20)] = 2
    """Each samples from the model that the last one left, and has all the steps."""
    samples: Annotated[int, Field(ge=2, le=1000)] = 24
    """Captions sampled for each photo."""
    kept: PositiveInt = 2
    """How many of them the model learns from."""
    sharpness: PositiveFloat = 60.0
    """How far the written captions that fit a photo best outvote the others."""
    jury: PositiveInt = 10_000
    """About how many written captions vote, at most. Time grows with their number."""

    @model_validator(mode="after")
    def _some_are_left_out(self) -> Self:
        if self.kept >= self.samples:
            raise ValueError("kept must be below samples")
        return self


class PartialSchedule(DecayedSchedule):
    partial_share: Annotated[float, Field(gt=0, lt=1)] = 0.09
    """The share of each batch that has labels alone."""
    embedding_speed: NonNegativeFloat = 0.1
    """The embeddings' learning rate, as a multiple of the rest's."""
    contrast: NonNegativeFloat = 3.0
    """Weight of a loss, beside a completion's, for saying its new words of similar images that lack them."""
    name_weight: PositiveFloat = 1.0
    """How many times less a completion's other words weigh in its loss than those of a new label."""
    balance: bool = True
    """Show images of rare new labels up to 8 times as often, so that each label gets a like share."""
    optimiser: Literal["adamw", "sgd"] = "adamw"
    """AdamW with a cosine decay, or the paper's SGD with momentum and a linear decay."""

    @property
    def partial_size(self) -> int:
        return max(round(self.batch_size * self.partial_share), 1)

    @property
    def captioned_size(self) -> int:
        return max(self.batch_size - self.partial_size, 1)


class CompletionSettings(Settings):
    mode: Literal["online", "offline"] = "online"
    """Complete each batch as it comes, or all partial captions at the start of each round of EM."""
    rounds: PositiveInt = 3
    """Rounds of offline EM. They share the stage's steps."""
    staleness: NonNegativeInt = 8
    """The most updates by which the weights behind an actor's completion may lag the trainer's."""
    noise: NonNegativeFloat = 0.75
    """Scale of the Gumbel noise in the search. With none, a model that learns from its own likeliest captions
    soon writes one sentence for all images."""
    beam_size: BeamSize = 2
    """Hypotheses kept for each state of an automaton."""
    min_words: NonNegativeInt = 9
    """The shortest completion. Short ones teach the model to be terse."""
    block_repeats: bool = True
    """Keep repeated words and pairs of words out of completions, where they would feed on themselves."""
    names_once: bool = False
    """Keep the small captioner from naming a new label twice in a completion."""
