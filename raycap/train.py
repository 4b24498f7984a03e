"""`raycap train` picks one of two recipes: `vlm` for a pretrained base, or `lstm` for `--base none`.

Each is imported only once it is chosen, and torch only once the user's files have been read.
"""

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from raycap.errors import InputError, Say

if TYPE_CHECKING:
    from raycap.engine.job import Job
    from raycap.engine.request import Request
    from raycap.methods.plan import TrainPlan
    from raycap.methods.settings import TrainSettings


def settings_class(has_base: bool) -> "type[TrainSettings]":
    if has_base:
        from raycap.vlm.settings import VlmSettings

        return VlmSettings
    from raycap.lstm.settings import LstmSettings

    return LstmSettings


def asks_for_a_base(request: "Request") -> bool:
    """The model that a run starts from decides, or else --base."""
    from raycap.methods.start import base_named
    from raycap.models.folder import read_config

    given = request.given
    if given.get("start"):
        return read_config(str(given["start"])).base_name is not None
    return "base" not in given or base_named(given["base"]) is not None


def resolve(request: "Request") -> "TrainSettings":
    """The settings alone, before the data has sized any."""
    has_base = asks_for_a_base(request)
    return _for_one_recipe(request, has_base).resolve(settings_class(has_base))


def make_plan(request: "Request", looks_for_gpus: bool = True) -> "TrainPlan":
    """Reads the photos, and decides what each one teaches."""
    has_base = asks_for_a_base(request)
    request = _for_one_recipe(request, has_base)
    if has_base:
        from raycap.vlm.plan import VlmPlan
        from raycap.vlm.pupil_plan import PupilPlan

        plan = (PupilPlan if request.given.get("server") else VlmPlan).of(request)
        return plan.for_its_device() if looks_for_gpus and not plan.problem else plan
    from raycap.lstm.plan import LstmPlan

    return LstmPlan.of(request)


def make_job(request: "Request", say: Say) -> "Job":
    plan = make_plan(request)
    if plan.problem:
        raise InputError(plan.problem)
    plan.check_files()
    say(plan.announcement())
    recipe = import_module("raycap.vlm.recipe" if asks_for_a_base(request) else "raycap.lstm.recipe")
    return recipe.job(plan, say)


def _for_one_recipe(request: "Request", has_base: bool) -> "Request":
    """The other recipe's settings have no effect. They are allowed, so that one file can serve both."""
    from raycap.engine.request import setting_fields

    if request.given.get("names") and not has_base:
        raise InputError("--names needs a pretrained base; leave it out, or leave out --base none.")
    if request.given.get("server") and not request.given.get("learn_from"):
        raise InputError("--server needs --learn-from, with the name of a model that it has.")
    if request.given.get("server") and not has_base:
        raise InputError("--server teaches a pretrained base; train one, and give --learn-from that run.")

    unknown = request.given.keys() - dict(setting_fields(settings_class(has_base))).keys()
    if not unknown:
        return request
    of_the_other = unknown & dict(setting_fields(settings_class(not has_base))).keys()
    reason = "with a pretrained --base" if has_base else "without a pretrained --base"
    return replace(request, ignored=dict.fromkeys(of_the_other, reason))
