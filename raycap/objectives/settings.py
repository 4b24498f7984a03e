"""The weights and choices inside each loss."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from raycap.settings import Rate, Settings, Share


class CaptionLossSettings(Settings):
    gamma: Share = 0.0
    """The self-critical share of the caption loss: gamma L_RL + (1 - gamma) L_XE."""
    reward: Literal["cider", "bleu"] = "cider"
    """The reward for a sampled caption: CIDEr-D or BLEU-4."""
    samples: Annotated[int, Field(ge=2)] = 5
    """Captions sampled for each image in a policy gradient."""
    label_smoothing: Rate = 0.0
    """The share of each XE target that is spread over the vocabulary."""
    captions_per_image: PositiveInt = 2
    """Reference captions drawn for each image of a batch in XE."""


Distance = Literal["classes", "pixels", "damsm"]
LeftPicture = Literal["drawing", "shrunk", "photo"]


class LoopSettings(Settings):
    beta1: Share = 0.5
    """Alpha's share of the supervised loss; the caption loss has the rest."""
    beta2: Share = 0.5
    """The share of the loop's feedback, alpha - r; the supervised loss has the rest."""
    alpha: Distance = "classes"
    """How far a drawing is from its photo: by a classifier's posteriors, the pixels, or DAMSM's codes."""
    left_sees: LeftPicture = "drawing"
    """What the captioner learns from in the left step: the generator's drawing, as in the paper; the photo
    shrunk to that size, which is a perfect drawing; or the photo itself."""


class TeacherSettings(Settings):
    share: Share = 0.7
    """The teacher's share of a captioned photo's reward, in the control too. Its references give the rest."""
    ridge: PositiveFloat = 2.0
    """The penalty in the drawing model's regression."""
    memory: PositiveInt = 10_000
    """The most captioned photos that the drawing model learns from."""


class MatchingSettings(Settings):
    gamma1: PositiveFloat = 4.0
    """Sharpness of a word's attention over the regions."""
    gamma2: PositiveFloat = 5.0
    """How far the best-matched word rules a caption's score."""
    gamma3: PositiveFloat = 10.0
    """Sharpness of the posterior over the batch."""
    weight: NonNegativeFloat = 1.0
    """Weight of the DAMSM loss in the generator's loss."""
    every: PositiveInt = 1
    """GAN pre-training adds the DAMSM loss on every n-th step alone, since it costs a backbone pass."""


class AdversarialSettings(Settings):
    loss: Literal["logistic", "hinge"] = "hinge"
    """AttnGAN's logistic loss, or the hinge loss, which is steadier in short runs."""
    weight: PositiveFloat = 10.0
    """Weight of the GAN, KL and layout terms in the generator's loss. Gradients through a frozen network are
    far larger than a discriminator's, and in a short run they drown it at a weight of 1."""
    kl_weight: NonNegativeFloat = 0.02
    """Weight of conditioning augmentation's KL divergence, beside the GAN term."""
    layout_weight: NonNegativeFloat = 10.0
    """Weight of the error in a drawing's 4 by 4 colour layout, beside the GAN term. AttnGAN has no such
    term; it teaches a short run that beaches are blue long before a discriminator can."""
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.125
    """Pictures are shifted by up to this share of a side before a discriminator sees them."""
    average_decay: Rate = 0.99
    """Decay of the generator's weight average, which is the model that draws in the end."""
    discriminator_speed: PositiveFloat = 1.0
    """The discriminators' learning rate, as a multiple of the generator's."""
