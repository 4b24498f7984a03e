"""`raycap train`, top to bottom: read, split, encode, fine-tune, learn names, loop, evaluate and publish.

`engine.driver.run_job` runs the stages, scores them and publishes the model. The functions here import
what they need as they go, so that a mistake in the user's files is reported before torch has loaded.
"""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from raycap.errors import InputError, Say

if TYPE_CHECKING:
    from raycap.engine.job import Job
    from raycap.engine.loader import Loader
    from raycap.engine.request import Request
    from raycap.engine.stage import Stage
    from raycap.models.encoders import Drawers
    from raycap.plan import TrainPlan

_QUICK_PHOTOS = {True: 96, False: 512}  # scored during a stage, by whether there is a base


def train_job(asked: "Request", say: Say) -> "Job":
    from raycap.engine.job import Job
    from raycap.engine.launch import check_files, with_base, with_networks
    from raycap.engine.migration import inherited_schedule
    from raycap.plan import TrainPlan

    # Read the photos into one table, and split it.
    plan = TrainPlan.of(asked)
    if plan.problem:
        raise InputError(plan.problem)
    check_files(plan.settings, chain(plan.training, *plan.validation))
    plan = plan.for_its_device()
    settings, sizes = plan.settings, plan.sizes
    lines = [*plan.table.lines(), *plan.lines(), *plan.asked.without_effect(settings)]
    say("\n".join([f"raycap train: preset {settings.preset}", *lines]))

    from raycap.methods import controls, words
    from raycap.models.encoders import checked_drawing, checked_tagger

    # Fetch the networks, and refuse what they cannot do.
    settings = with_base(settings, plan.asked)
    if not inherited_schedule(asked.out):
        settings = words.sized_by_pieces(settings, plan.captioned, plan.sized, say)
    settings = with_networks(settings, plan.asked, say, plan.captioned)
    seen_by = checked_tagger(settings.tagger) if settings.base else settings.backbone
    drawers = checked_drawing(settings.draws, seen_by) if settings.pick else None
    plan = replace(plan, settings=settings, forms=words.sayable(settings, plan.forms, plan.captioned))

    has_control = sizes.captioned and (sizes.labelled or sizes.unlabelled) and not settings.no_control
    return Job(
        "train",
        settings,
        plan.table,
        partial(_stages, plan, drawers),
        result=controls.FINAL,
        control="baseline" if has_control else controls.FINAL,
        sized=plan.sized,
        trained_on=plan.training,
        order=("zero_shot", "baseline", "no_unlabelled", controls.FINAL),
        counts={f"{kind}_images": count for kind, count in zip(sizes._fields, sizes[:3], strict=False)},
        conclude=partial(controls.conclude, settings, sizes),
    )


def _stages(plan: "TrainPlan", drawers: "Drawers | None", loader: "Loader") -> list["Stage"]:
    from raycap.engine.loader import NOTHING_READABLE
    from raycap.engine.stage import Stage
    from raycap.engine.validation import Validation
    from raycap.methods import completer, controls, distil, finetune, names, rounds, tagging, words
    from raycap.methods.lookup import MOST_CAPTIONED, Neighbours

    # Encode the photos that the store has not seen.
    settings, forms, (with_captions, with_labels) = plan.settings, plan.forms, plan.validation
    scored = with_captions + with_labels
    store = loader.features([*plan.captioned, *plan.completed, *plan.asked_about, *plan.described, *scored])
    quick = _QUICK_PHOTOS[bool(settings.base)]
    validation = Validation(store.shards(with_captions), store.shards(with_labels), plan.scored, quick)
    uncaptioned = plan.labelled + plan.unlabelled
    taught = distil.taught_photos(settings, uncaptioned, forms, loader) if settings.learn_from else []
    table = words.words_for(settings, plan.captioned + taught, forms)
    corpus = loader.corpus(table, validation, store.shards(plan.captioned), forms, plan.style)
    corpus = replace(corpus, config=corpus.config.model_copy(update={"facts": plan.facts}))

    # A base also has SigLIP's embeddings. The look-up, a control in every report, reads them.
    embedded, linked = store, plan.linked
    if settings.base:
        photos = [*plan.examples, *plan.captioned[:MOST_CAPTIONED], *linked]
        corpus, embedded = loader.with_siglip(corpus, settings.tagger, photos, scored)
    written = Neighbours(plan.captioned, embedded, corpus.config.embedded_regions)
    corpus = written.with_control(corpus)
    if settings.learn_from:
        return controls.with_controls(settings, [distil.student_stage(settings, corpus, taught, store)])

    # Where captions repeat, the base learns to use what the look-up offers.
    examples = plan.captioned
    if plan.looks_up:
        examples = written.examples(corpus := written.offering(corpus, loader))
        corpus = replace(corpus, captioned=store.shards(examples))

    # A base's tagger learns which photo has which name. A trained model needs no more to say them.
    if plan.names:
        asked_about = store.shards(plan.asked_about)
        corpus = tagging.with_tagger(corpus, plan.names, plan.examples, asked_about, embedded, loader)
        if settings.start and not plan.captioned:
            return controls.with_controls(settings, [Stage("ps3", corpus, settings.ps3, [])])
    voice = completer.Voice.of(corpus.config) if corpus.config.naming else None
    lesson = names.lesson_of(settings, plan.completed, forms, plan.new, plan.captioned, store, voice)
    if not (corpus.captioned or (lesson and settings.base)):
        raise InputError(NOTHING_READABLE)

    # Fine-tune on the captions.
    stages = [finetune.xe_stage(settings, corpus)] if corpus.captioned else []

    # A base loops before it learns the names, which its picks could wear away.
    both = plan.captioned, plan.described
    looping = (
        rounds.loop_stages(settings, corpus, drawers, both, lesson, loader)
        if drawers and store.shards(plan.described)
        else []
    )
    stages += looping if settings.base else []

    # Learn the names. A caption that lacks its photo's name would teach the opposite, so it sits this out.
    if lesson:
        unnamed = {photo.key for photo in plan.labelled}
        captioned = store.shards(photo for photo in examples if photo.key not in unnamed)
        stages.append(names.names_stage(settings, corpus, lesson, captioned))

    # The small captioner ends with self-critical training and the loop.
    if not settings.base:
        stages += [rounds.self_critical_stage(settings, corpus, lesson), *looping]

    # Bare photos change the look-up alone, and no weight.
    return controls.with_controls(
        settings, stages, written.offering(corpus, loader, linked) if linked else None
    )
