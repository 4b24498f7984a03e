"""A list of names in the place of a model's own. They need no photo."""

from collections.abc import Sequence
from itertools import chain

import torch

from raycap.errors import InputError
from raycap.models.hub import SIGLIP2
from raycap.models.labels import worded_labels
from raycap.tagging.names import Name, Naming
from raycap.tagging.siglip import checked_tagger
from raycap.tagging.tagger import Example, Tagger, zero_shot_head
from raycap.text.labels import label_key, label_text
from raycap.vlm.config import VlmConfig


def with_listed_names(
    config: VlmConfig, tagger: Tagger | None, names: Sequence[str], device: torch.device
) -> tuple[VlmConfig, Tagger]:
    forms = worded_labels(config, names)
    if not forms:
        raise InputError("No name is given; give a list of them.")

    encoder = config.siglip or checked_tagger(SIGLIP2)
    earlier = config.naming or Naming(encoder=encoder, names={}, retired=tuple(chain(*config.names.values())))
    written = {label_key(name): label_text(name) for name in names}
    naming = earlier.with_only(
        {key: earlier.names.get(key) or Name(label=written[key], phrases=forms[key]) for key in forms}
    )

    # The photos of the other names still show what these names are not.
    examples = []
    for example in tagger.examples(earlier) if tagger else ():
        listed = tuple(key for key in example.names if key in forms)
        examples.append(Example(example.embedding, listed, shows_another=listed != example.names))
    new_tagger, _ = Tagger.fit(naming, zero_shot_head(encoder, naming.names.values(), device), examples)

    changes = {"naming": naming, "siglip": encoder, "names": {**config.names, **forms}}
    return config.model_copy(update=changes), new_tagger
