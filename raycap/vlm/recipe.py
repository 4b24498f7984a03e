"""The default job of `raycap train`, from top to bottom.

`plan.py` has read the photos and decided what each one teaches. `job` then checks and fetches the networks,
and once Ray runs, `prepare` stores the photos' features and lays out the stages. The engine trains those,
scores them and publishes the model.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from raycap.data.record import Records
from raycap.data.shards import Shards
from raycap.data.store import Store
from raycap.decoding.form import CaptionForm
from raycap.decoding.labels import LabelConstraints
from raycap.engine.features import NOTHING_READABLE, FeatureCache
from raycap.engine.job import Experiment, Job
from raycap.engine.stage import Source, Stage, Term
from raycap.engine.validation import Validation
from raycap.errors import InputError, Say
from raycap.evaluation.evaluator import FEW_PHOTOS
from raycap.methods import controls, distillation
from raycap.methods.completer import Completer
from raycap.methods.cross_entropy import AnchoredCrossEntropy, CrossEntropy
from raycap.methods.diffusion import DiffusionDrawer, DrawingModels
from raycap.methods.ps3 import CompletedLabels, LabelData, labelled_source, ps3_stage
from raycap.methods.pseudo_labels import PseudoLabels, pseudo_label_stages
from raycap.methods.reranker import Drawer, RerankerData, TextEmbeddingDrawer
from raycap.methods.settings import PseudoLabelSettings
from raycap.models.hub import HubModel, whole_folder
from raycap.runs.folder import ZERO_SHOT
from raycap.tagging.prior import OF_STOCK_CAPTIONS, least_share
from raycap.tagging.retrieval import MOST_CAPTIONED
from raycap.tagging.siglip import ImageEmbeddings, checked_tagger
from raycap.vlm import preflight
from raycap.vlm.captions import UsersCaptions
from raycap.vlm.completer import NamingCompleter
from raycap.vlm.plan import QUICK_VALIDATION_PHOTOS, VlmPlan
from raycap.vlm.pupil_plan import OF_THE_TEACHER, PupilPlan
from raycap.vlm.settings import VlmJobSettings, VlmPs3Settings
from raycap.vlm.spec import VlmSpec, feature_extractor
from raycap.vlm.tagger_fitting import with_attributes, with_tagger


def job(plan: VlmPlan, say: Say) -> Job:
    """Refuses what the networks cannot do, and downloads them, before Ray starts."""
    if isinstance(plan, PupilPlan):
        from raycap.vlm.pupil import check_server  # the client takes a second to import

        check_server(plan.settings, say)
    settings = preflight.with_checked_base(plan.settings)
    settings = preflight.sized_by_tokens(settings, plan.captioned, plan.adjustable_settings, say)
    say(preflight.memory_line(settings, plan.captioned))
    whole_folder(settings.base, settings.revision)

    # A start whose tagger or retriever was fitted to one SigLIP keeps that one.
    siglip = (plan.start and plan.start.needed_siglip) or checked_tagger(settings.tagger)
    whole_folder(siglip.name, siglip.revision)
    drawing = DrawingModels.checked(settings.draws, runs_siglip=siglip) if settings.pick else None
    labels = (
        distillation.checked_teacher(settings.teacher_run, plan.labels)
        if settings.teacher_run
        else plan.labels
    )

    plan = replace(plan, settings=settings, labels=labels)
    train_job = controls.train_job(plan, partial(prepare, plan, siglip, drawing))
    return replace(train_job, check_gpu_memory=partial(preflight.check_gpu_memory, settings))


def prepare(
    plan: VlmPlan, siglip: HubModel, drawing: DrawingModels | None, cache: FeatureCache
) -> Experiment:
    settings = plan.settings
    model = VlmSpec.of(settings, settings.start, names=plan.labels.forms)
    model = model.with_config(
        facts=plan.facts, siglip=siglip, template=settings.template, max_characters=settings.max_characters
    )

    # 1. Run the frozen networks on the photos that the cache has not seen.
    labelled = plan.labelled if settings.teacher_run else plan.completed
    seen_by_the_base = plan.captioned + labelled + plan.pseudo_labelled + plan.validation.all
    features = cache.extract(feature_extractor(settings), seen_by_the_base)
    seen_by_siglip = (
        plan.tagger_examples
        + plan.attribute_examples
        + plan.captioned[:MOST_CAPTIONED]
        + plan.linked
        + (plan.candidates if isinstance(plan, PupilPlan) else [])
        + plan.validation.all
    )
    embeddings = cache.extract(ImageEmbeddings(siglip, settings.precision), seen_by_siglip)

    # 2. Fit the tagger, which says what a photo shows.
    if plan.names:
        model = with_tagger(model, plan.naming(siglip), embeddings.shards(plan.tagger_examples), cache)
    if plan.attribute_examples:
        model = with_attributes(model, embeddings.shards(plan.attribute_examples), cache)

    # 3. The user's captions say how to write. They become examples, and the retrieval prior.
    captions = UsersCaptions.of(plan.captioned, model.config.names, plan.facts, siglip, cache)
    if captions.left_out:
        cache.terminal.say(captions.left_out_line())
    share = least_share(plan.captions, preflight.is_familiar_language(settings, plan.captions))
    if captions.examples and not settings.teacher_run:
        model = captions.with_prior(captions.with_their_form(model), share, embeddings, cache)
    elif plan.completed:
        model = model.with_config(form=CaptionForm(numbers=()))  # a small base invents what print says

    # 4. Lay out the stages that train the adapter.
    validation = Validation(
        features.shards(plan.validation.captioned),
        features.shards(plan.validation.labelled),
        plan.scored_forms,
        embeddings.shards(plan.validation.all),
        quick_captioned=QUICK_VALIDATION_PHOTOS,
        quick_labelled=0 if plan.names else QUICK_VALIDATION_PHOTOS,  # no stage changes what the tagger says
    )
    if isinstance(plan, PupilPlan):
        from raycap.vlm.pupil import taught_stage

        if plan.linked:
            model = captions.with_prior(model, share, embeddings, cache, plan.linked)
        stage = taught_stage(plan, model, captions, embeddings, cache)
        stages = controls.in_sequence([stage], validation)
        return _experiment(plan, stages, _controls_of_a_pupil(plan, model, stages), validation, embeddings)
    if settings.teacher_run:
        by_teacher = distillation.captioned_by_teacher(
            settings, plan.labelled + plan.unlabelled, plan.labels.forms, cache
        )
        stages = [distillation.student_stage(settings, model, captions.examples, by_teacher, features)]
    elif plan.trains_no_weight:
        stages = [_untrained("names", model, settings)]
    elif plan.completed:
        label_data = LabelData.of(plan.labels, plan.completed, features, settings.ps3.balance)
        if not label_data.shards:
            raise InputError(NOTHING_READABLE)
        stages = [labels_stage(settings, model, label_data, captioned=())]
    else:
        stages = _caption_stages(plan, model, captions.examples, drawing, features, cache)

    # 5. Chain them, and add the controls that show what each kind of photo added.
    stages = controls.in_sequence(stages, validation)
    control_stages = _control_stages(plan, model, stages)

    # 6. Unlabelled photos improve the retriever and no weight, so their control is the same adapter.
    if plan.linked:
        stages[-1] = replace(
            stages[-1], model=captions.with_prior(model, share, embeddings, cache, plan.linked)
        )
        name = controls.NO_UNLABELLED if plan.names else controls.BASELINE
        control_stages.insert(0, _untrained(name, model, settings, after=stages[-1]))

    # 7. The share was guessed from the captions. Where validation can tell, a higher one may replace it.
    if model.config.prior and share < OF_STOCK_CAPTIONS and len(plan.validation.captioned) >= FEW_PHOTOS:
        prior = model.config.prior.model_copy(update={"share": OF_STOCK_CAPTIONS})
        copying = model.with_config(prior=prior)
        control_stages.insert(0, _untrained(controls.COPYING, copying, settings, after=stages[-1]))

    return _experiment(plan, stages, control_stages, validation, embeddings)


def _experiment(
    plan: VlmPlan, stages: list[Stage], control_stages: list[Stage], validation: Validation, embeddings: Store
) -> Experiment:
    experiment = Experiment(stages if plan.settings.no_control else stages + control_stages, validation)
    return controls.with_retrieval_baseline(experiment, plan.captioned, plan.validation.captioned, embeddings)


def _caption_stages(
    plan: VlmPlan,
    model: VlmSpec,
    examples: Records,
    drawing: DrawingModels | None,
    features: Store,
    cache: FeatureCache,
) -> list[Stage]:
    captioned = features.shards(examples)
    if not captioned:
        only_particulars = "The captions hold nothing but names, dates and numbers; give those as labels."
        raise InputError(NOTHING_READABLE if examples else only_particulars)
    stages = [xe_stage(plan.settings, model, captioned)]

    unlabelled = features.shards(plan.pseudo_labelled)
    if drawing and unlabelled:
        stages += _loop_stages(plan, model, drawing, captioned, unlabelled, cache)
    if plan.names:  # the labelled photos have taught the tagger, and train no weight
        stages.append(_untrained("names", model, plan.settings))
    return stages


def _control_stages(plan: VlmPlan, model: VlmSpec, stages: Sequence[Stage]) -> list[Stage]:
    settings, untaught = plan.settings, model.without_tagger()
    if plan.names and plan.captioned:
        xe = stages[0]
        if model.config.naming and model.config.naming.is_in_prompt:
            # It trains for as long as the user's model did, which only a score can repay.
            baseline = replace(xe, name=controls.BASELINE, model=untaught, compared=True)
            control_stages = [baseline] if plan.validation.all else []
        else:
            control_stages = [_untrained(controls.BASELINE, untaught, settings, after=xe)]
        if plan.pseudo_labelled:
            control_stages.insert(0, _untrained(controls.NO_UNLABELLED, model, settings, after=xe))
    else:
        control_stages = controls.control_stages(settings, stages, untaught)
    published = model.as_published().with_config(template=None, max_characters=None)
    return [*control_stages, _untrained(ZERO_SHOT, published, settings)]


def _controls_of_a_pupil(plan: PupilPlan, model: VlmSpec, stages: Sequence[Stage]) -> list[Stage]:
    """The first is the default job without the teacher, whose model is `model`."""
    (taught,) = stages
    name = controls.NO_UNLABELLED if plan.sizes.labelled else controls.BASELINE
    without_teacher = taught.without(OF_THE_TEACHER, name=name, model=model)
    others = _control_stages(plan, model, [without_teacher])
    return [without_teacher, *(stage for stage in others if stage.name != name)]


def _untrained(name: str, model: VlmSpec, settings: VlmJobSettings, after: Stage | None = None) -> Stage:
    """A model to score, with the adapter of an earlier stage or of its start."""
    trained: tuple[Stage, ...] = ()
    if after:
        trained = (after,) if after.terms else after.after
    return Stage(name, model, settings.xe, terms=[], after=trained, compared=True)


def xe_stage(settings: VlmJobSettings, model: VlmSpec, captioned: Shards) -> Stage:
    """Plain fine-tuning on the captions."""
    source = Source("captioned", captioned, settings.xe.batch_size, model.columns)
    return Stage("xe", model, settings.xe, [CrossEntropy(source, settings.label_smoothing)])


def labels_stage(settings: VlmPs3Settings, model: VlmSpec, label_data: LabelData, captioned: Shards) -> Stage:
    """PS3 on the labelled photos. The captioned ones, if there are any, keep the style meanwhile."""
    schedule, labels = settings.ps3, label_data.labels
    constraints = LabelConstraints(labels.forms, labels.taught, settings.rule)
    completer_class = NamingCompleter if model.config.naming else Completer
    completer = completer_class(model, constraints, settings.completion, settings.seed)

    terms: list[Term] = []
    if captioned:
        captions = Source("captioned", captioned, schedule.captioned_size, model.columns)
        terms.append(AnchoredCrossEntropy(captions, settings.anchor))
    labelled_size = schedule.partial_size if captioned else schedule.batch_size
    labelled = labelled_source(completer, label_data.shards, labelled_size)
    terms.append(CompletedLabels(labelled, completer, settings.label_smoothing))
    return ps3_stage(model, schedule, terms)


def _loop_stages(
    plan: VlmPlan,
    model: VlmSpec,
    drawing: DrawingModels,
    captioned: Shards,
    unlabelled: Shards,
    cache: FeatureCache,
) -> list[Stage]:
    """Proposals cost a base more than their drawings do, so only the unlabelled photos get any."""
    settings, schedule = plan.settings, plan.settings.picks
    assert drawing.siglip
    embedder = ImageEmbeddings(drawing.siglip, settings.precision)
    drawer: Drawer = (
        DiffusionDrawer(drawing.pipeline, embedder) if drawing.pipeline else TextEmbeddingDrawer()
    )
    reranker = RerankerData.prepare(cache, embedder, plan.captioned, schedule.jury, [plan.pseudo_labelled])

    keep_the_style = AnchoredCrossEntropy(
        Source("captioned", captioned, schedule.batch_size, model.columns), settings.anchor
    )
    learn_from_the_best = PseudoLabels(
        Source("unlabelled", unlabelled, schedule.batch_size, model.columns),
        unlabelled=None,
        settings=schedule.part(PseudoLabelSettings),
        reranker=replace(reranker, drawer=drawer),
    )
    return pseudo_label_stages(model, schedule, [keep_the_style, learn_from_the_best])
