"""What a base takes from the user's captions: its training examples, their form, and its retrieval prior."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, cycle

import torch

from raycap.data.record import Record, Records, some_names
from raycap.data.store import Store
from raycap.decoding.form import CaptionForm
from raycap.engine.features import FeatureCache
from raycap.engine.plan import identity_of
from raycap.files import read_json, write_json
from raycap.home import cache as cache_file
from raycap.locations import Location
from raycap.models.features import read_embeddings
from raycap.models.hub import HubModel
from raycap.tagging.prior import Prior
from raycap.tagging.proper_names import proper_names_among
from raycap.tagging.retrieval import MOST_CAPTIONED, Retriever, caption_scores
from raycap.tagging.siglip import CaptionEmbeddings, TextEncoder, read_caption_embeddings
from raycap.text.facts import Facts
from raycap.text.labels import Forms
from raycap.text.openings import openings_of
from raycap.text.particulars import Particulars, with_gaps
from raycap.text.phrases import has_a_digit, holds, named_in
from raycap.vlm.spec import VlmSpec

_PARTICULARS_SHOWN = 12
_PHOTOS_FOR_THE_FORM = 2000
_WITHOUT_A_FACT_EVERY = 2
"""One example in so many is also learnt with a fact left out."""


@dataclass(frozen=True)
class UsersCaptions:
    photos: Records
    """With their captions as the user wrote them."""
    names: Forms
    """The model's. They stay in the captions, since the tagger decides which photos get them."""
    facts: Facts
    particulars: Particulars

    @classmethod
    def of(
        cls, photos: Records, names: Forms, facts: Facts, siglip: HubModel, cache: FeatureCache
    ) -> "UsersCaptions":
        captions_by_photo = [photo.captions for photo in photos]
        doubtful = Particulars(captions_by_photo).doubtful_words
        proper_names = _proper_names(doubtful, siglip, cache) if doubtful else []
        return cls(photos, names, facts, Particulars(captions_by_photo, frozenset(proper_names)))

    @cached_property
    def examples(self) -> list[Record]:
        """Without what holds for one photo alone. Their labels are the names that their captions hold."""
        examples = []
        for photo in self.photos:
            captions_by_prompt = defaultdict(list)
            for caption in filter(None, self._general_captions(photo)):
                names = tuple(sorted(set(named_in(caption, self.names))))
                captions_by_prompt[names, self._facts_behind(caption, photo)].append(caption)
            for (names, facts), captions in captions_by_prompt.items():
                examples.append(replace(photo, captions=tuple(captions), labels=names, facts=facts))
        return examples + self._with_a_fact_left_out(examples[::_WITHOUT_A_FACT_EVERY])

    def _facts_behind(self, caption: str, photo: Record) -> tuple[str, ...]:
        """Less the attributes that this caption leaves out, though most captions state them."""
        stated = self.facts.attributes.keys() & self.facts.repeated
        cells = zip(self.facts.columns, photo.facts, strict=False)
        return tuple(
            "" if column in stated and not holds(caption, [value]) else value for column, value in cells
        )

    def _with_a_fact_left_out(self, examples: Records) -> list[Record]:
        """Of the prompt and the captions, so that the model does not make up one that a photo lacks."""
        shorter = []
        for example, column in zip(examples, cycle(self.facts.repeated)):
            values = dict(zip(self.facts.columns, example.facts, strict=False))
            if value := values.get(column):
                kind = self.facts.worded(())[column]
                captions = (
                    with_gaps(caption, [value], kind)
                    if kind
                    else self.particulars.without_phrase(caption, value)
                    for caption in example.captions
                )
                facts = tuple((values | {column: ""}).values())
                shorter.append(replace(example, captions=tuple(filter(None, captions)), facts=facts))
        return [example for example in shorter if example.captions]

    @cached_property
    def left_out(self) -> set[str]:
        return {
            particular
            for photo in self.photos
            for caption in photo.captions
            for particular in self.particulars.found_in(caption, self._kept(photo))
        }

    def left_out_line(self) -> str:
        listed = some_names(self.left_out, _PARTICULARS_SHOWN)
        return (
            f"Not learnt, since no other photo may get them: {listed}. "
            "To keep one, make it a label or a {column} of --prompt"
        )

    def with_their_form(self, model: VlmSpec) -> VlmSpec:
        examples = self.examples[:_PHOTOS_FOR_THE_FORM]
        captions = [with_gaps(caption, photo.facts) for photo in examples for caption in photo.captions]

        # A model that has learnt where numbers stand would make some up.
        has_numbers = any(map(has_a_digit, chain(self.left_out, *(photo.facts for photo in self.photos))))
        numbers = list(filter(has_a_digit, self.particulars.words_of_the_style)) if has_numbers else None
        return model.with_config(form=CaptionForm.of(captions, numbers), openings=openings_of(captions))

    def with_prior(
        self, model: VlmSpec, share: float, embeddings: Store, cache: FeatureCache, unlabelled: Records = ()
    ) -> VlmSpec:
        """`embeddings` has SigLIP's, of the captioned photos and of the unlabelled ones."""
        photos = []
        for photo in self.photos[:MOST_CAPTIONED]:
            captions = [
                with_gaps(caption, photo.facts) for caption in self._general_captions(photo) if caption
            ]
            if captions and embeddings.key(photo) in embeddings.places:
                photos.append(replace(photo, captions=tuple(captions)))
        if not photos:
            return model

        of_their_captions = None
        if share and len(photos) > 1:  # they take time, and pay only where the prior is used much
            assert model.config.siglip
            store = cache.extract(CaptionEmbeddings(model.config.siglip), photos)
            by_photo = read_caption_embeddings(store.shards(photos))
            of_their_captions = torch.stack([of_one.mean(dim=0) for of_one in by_photo])

        distinct_captions, scores = caption_scores([photo.captions for photo in photos])
        retriever = Retriever.fit(
            scores,
            read_embeddings(embeddings.shards(photos)),
            caption_embeddings=of_their_captions,
            unlabelled=read_embeddings(embeddings.shards(unlabelled)) if unlabelled else None,
        )
        prior = Prior(captions=distinct_captions, share=share)
        return replace(model.with_config(prior=prior), retriever=retriever)

    def _general_captions(self, photo: Record) -> list[str]:
        return [self.particulars.without(caption, self._kept(photo)) for caption in photo.captions]

    def _kept(self, photo: Record) -> list[str]:
        return [*self._phrases_of_names, *filter(None, photo.facts)]

    @cached_property
    def _phrases_of_names(self) -> list[str]:
        """Only those that the captions have, since a list may hold thousands."""
        text = " / ".join(caption for photo in self.photos for caption in photo.captions)
        return [phrase for key in set(named_in(text, self.names)) for phrase in self.names[key]]


def _proper_names(words: list[str], siglip: HubModel, cache: FeatureCache) -> list[str]:
    file = cache_file("taggers", f"proper-names-{identity_of([siglip, words])}.json")
    if not file.exists():
        cache.run_on_an_actor("words", partial(_save_proper_names, words, siglip, file))
    return list(read_json(file))


def _save_proper_names(words: list[str], siglip: HubModel, file: Location, device: torch.device) -> None:
    encoder = TextEncoder(siglip, device, precision="auto")  # for a yes or a no, bfloat16 is exact enough
    write_json(file, proper_names_among(words, encoder))
