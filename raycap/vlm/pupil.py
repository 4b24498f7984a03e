"""A served model teaches a base: it captions a budget of photos, and those join the user's own."""

from contextlib import closing
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.data.record import Record, Records
from raycap.data.store import Store
from raycap.engine.features import FeatureCache
from raycap.engine.stage import Stage
from raycap.errors import InputError, Say
from raycap.methods.distillation import mixed_stage
from raycap.models.features import embeddings_by_id, read_embeddings
from raycap.models.labels import worded_tags
from raycap.runs.events import Progress
from raycap.server.client import ChatClient
from raycap.tagging import choice
from raycap.tagging.attributes import AttributeTagger
from raycap.tagging.retrieval import MOST_CAPTIONED, Retriever
from raycap.tagging.tagger import Tagger
from raycap.text.particulars import with_gaps
from raycap.vlm.captions import UsersCaptions
from raycap.vlm.preflight import sized_by_tokens
from raycap.vlm.pupil_plan import CANDIDATES_AT_ONCE, OF_THE_TEACHER, PupilPlan, taught_naming
from raycap.vlm.served import ServedModel, ServedPhoto
from raycap.vlm.served_examples import ExampleCaptions
from raycap.vlm.settings import VlmSettings
from raycap.vlm.spec import VlmSpec, feature_extractor

_WEIGHT_OF_THE_USERS = 3
"""A caption of the user's counts as so many of the teacher's, in the batches and in the retrieval prior."""
_CAPTIONS_SHOWN = 3


def check_server(settings: VlmSettings, say: Say) -> None:
    _client(settings, say).check_it_is_there()


def taught_stage(
    plan: PupilPlan, model: VlmSpec, captions: UsersCaptions, embeddings: Store, cache: FeatureCache
) -> Stage:
    """Fine-tuning on the user's captions and the teacher's. `model` is as it would be without a teacher."""
    assert model.config.siglip
    photos = _captioned_by_server(plan, model, captions, embeddings, cache)
    of_teacher = UsersCaptions.of(photos, model.config.names, plan.facts, model.config.siglip, cache)
    if not of_teacher.examples:
        raise InputError(f"{plan.settings.learn_from}: gave no caption to learn from; give another model.")
    model = _as_pupil(model, of_teacher, embeddings)
    if not plan.captioned:  # only now is it known how long a caption is
        sized = sized_by_tokens(plan.settings, photos, plan.adjustable_settings, cache.terminal.say)
        model = model.with_config(search=sized.search)

    features = cache.extract(feature_extractor(plan.settings), [*plan.captioned, *photos])
    shards = {
        "captioned": features.shards(captions.examples),
        OF_THE_TEACHER: features.shards(of_teacher.examples),
    }
    return mixed_stage(plan.settings, model, shards, _WEIGHT_OF_THE_USERS)


def _captioned_by_server(
    plan: PupilPlan, model: VlmSpec, captions: UsersCaptions, embeddings: Store, cache: FeatureCache
) -> list[Record]:
    """The chosen photos whose captions passed the checks."""
    settings, say = plan.settings, cache.terminal.say
    examples = ExampleCaptions.of(captions, embeddings)
    chosen = _covering(plan, examples, embeddings)
    embedding_of = embeddings_by_id(embeddings.shards(chosen))
    teacher = ServedModel(
        model.config.model_copy(update={"template": None}),  # the pupil fills it in itself
        _client(settings, say),
        embed=lambda photo, picture: embedding_of[photo.name],
        examples=examples,
        tagger=Tagger.load(model.tagger_file) if model.tagger_file else None,
        attribute_tagger=AttributeTagger.load(model.attributes_file) if model.attributes_file else None,
    )

    photos = (
        ServedPhoto(photo.id, photo, worded_tags(photo.labels, model.config.names), photo.facts)
        for photo in chosen
    )
    captioned = []
    cache.terminal.show(Progress("captions", 0, len(chosen)))
    with closing(teacher.caption_each(photos)) as answers:
        for done, (photo, answer) in enumerate(zip(chosen, answers, strict=True), start=1):
            if answer.problem:
                say(f"Left out {photo.id}: {answer.problem}")
            else:
                cells = dict(zip(plan.facts.columns, photo.facts, strict=False)) | dict(answer.attributes)
                facts = tuple(cells.get(column, "") for column in plan.facts.columns)
                captioned.append(replace(photo, captions=(answer.text,), facts=facts))
            cache.terminal.show(Progress("captions", done, len(chosen)))

    say(f"Learning from {len(captioned):,} of the {len(chosen):,} photos that it was sent")
    for photo in captioned[:_CAPTIONS_SHOWN]:
        say(f"  {photo.id}: {photo.captions[0]}")
    return captioned


def _client(settings: VlmSettings, say: Say) -> ChatClient:
    assert settings.learn_from
    return ChatClient(settings, settings.learn_from, say)


def _covering(plan: PupilPlan, examples: ExampleCaptions, embeddings: Store) -> list[Record]:
    """As `raycap choose` would: what the user's captions leave uncovered, and no near copies."""
    candidates = [photo for photo in plan.candidates if embeddings.key(photo) in embeddings.places]
    captioned = examples.embeddings if examples.photos else None
    chosen: list[Record] = []
    for start in range(0, len(candidates), CANDIDATES_AT_ONCE):
        part = candidates[start : start + CANDIDATES_AT_ONCE]
        count = plan.photos_to_send * (start + len(part)) // len(candidates) - len(chosen)
        if count:
            choices = choice.choose(read_embeddings(embeddings.shards(part)), count, captioned)
            chosen += [part[one.photo] for one in choices]
    return chosen


def _as_pupil(model: VlmSpec, of_teacher: UsersCaptions, embeddings: Store) -> VlmSpec:
    """From the model that there is without a teacher."""
    if model.config.naming:
        model = model.with_config(naming=taught_naming(model.config.naming))
    if not (model.config.prior and model.retriever):  # the user has written no wording to keep
        return of_teacher.with_their_form(model)

    taught = ExampleCaptions.of(of_teacher, embeddings)
    photos: Records = taught.photos[:MOST_CAPTIONED]
    texts = tuple(with_gaps(photo.captions[0], photo.facts) for photo in photos)
    prior = model.config.prior
    retriever = _with_more_voters(model.retriever, taught.embeddings[: len(photos)], len(prior.captions))
    prior = prior.model_copy(update={"captions": prior.captions + texts})
    return replace(model.with_config(prior=prior), retriever=retriever)


def _with_more_voters(retriever: Retriever, embeddings: Tensor, first_caption: int) -> Retriever:
    """Each new photo votes for its own caption, with less weight than the user's photos have.

    They do not join its `photos`, by which `raycap choose` knows what a person has captioned.
    """
    choices = retriever.choices.new_zeros(len(embeddings), retriever.choices.shape[1])
    votes = retriever.votes.new_zeros(choices.shape)
    choices[:, 0] = first_caption + torch.arange(len(embeddings))
    votes[:, 0] = retriever.votes[:, 0].mean() / _WEIGHT_OF_THE_USERS
    keys = F.normalize(embeddings - retriever.centre).to(retriever.keys.dtype)
    more = {"keys": keys, "choices": choices, "votes": votes}
    tensors = dict(retriever.named_buffers())
    return Retriever(tensors | {name: torch.cat([tensors[name], rows]) for name, rows in more.items()})
