"""What each preset changes in the defaults. A job takes the groups that it has."""

from typing import Any

from raycap.lstm.settings import TINY_NETWORKS
from raycap.models.hub import SIGLIP

Preset = dict[str, Any]
"""Values by the setting's name. A group of settings is a dict, or its settings have dotted names."""

_SMALL_NETWORKS: Preset = {
    **TINY_NETWORKS,
    "java_metrics": False,
    "text_encoder": {"embedding": 32, "width": 32, "dropout": 0.1},
    "drawing": {"size": 32, "condition": 32, "discriminator_width": 16},
    "judging": {"judge": "resnet50.a1_in1k", "size": 64},
    "judges": {"text": None},
}

_SMOKE: Preset = {
    **_SMALL_NETWORKS,
    "max_images": 480,
    "xe": {"steps": 40, "batch_size": 32},
    "scst": {"steps": 4, "batch_size": 8},
    "damsm": {"steps": 8, "batch_size": 16},
    "gan": {"steps": 8, "batch_size": 8},
    "turbo": {"steps": 3, "batch_size": 8, "unlabelled_ratio": 3},
}

_DEMO: Preset = {
    **_SMALL_NETWORKS,
    "xe": {"steps": 600, "learning_rate": 5e-3},
    "scst": {"steps": 150},
    "damsm": {"steps": 300, "batch_size": 32, "learning_rate": 5e-3},
    "gan": {"steps": 800, "learning_rate": 4e-3},
    "adversarial": {"weight": 50.0, "layout_weight": 200.0, "average_decay": 0.97},
    "matching": {"every": 8},
    "picks": {"samples": 32, "temperature": 1.2, "sharpness": 120.0},
    "turbo": {
        "steps": 140,
        "batch_size": 16,
        "unlabelled_ratio": 3,
        "learning_rate": 3e-3,
        "drawing_learning_rate": 2e-3,
    },
}

_PAPER: Preset = {
    "device": "cuda",
    # The captioner and the loop
    "backbone": {"name": "resnet50.a1_in1k"},
    "alpha": "classes",
    "picks": {"samples": 5, "kept": 1, "temperature": 0.6},
    "samples": 5,
    "captions_per_image": 5,
    "captioner": {"embedding": 300, "hidden": 512, "dropout": 0.5, "feature_dropout": 0.1},
    "search": {"length_penalty": 0.0},
    # AttnGAN
    "text_encoder": {"embedding": 300, "width": 256, "dropout": 0.5},
    "drawing": {
        "size": 256,
        "stages": 3,
        "width": 48,
        "noise": 100,
        "condition_noise": 1.0,
        "residual_blocks": 3,
        "discriminator_width": 96,
        "spectral_norm": False,
    },
    "judging": {"classifier": "inception_v3.tf_in1k", "size": None},
    "judges": {"size": None},
    "matching": {"weight": 50.0, "every": 1},
    "adversarial": {
        "loss": "logistic",
        "weight": 1.0,
        "kl_weight": 1.0,
        "layout_weight": 0.0,
        "shift": 0.0,
        "average_decay": 0.999,
    },
    # The turbo paper gives no schedule, so the steps are about 30, 10, 50, 120 and 5 passes over COCO.
    "xe": {"steps": 35_000, "batch_size": 96, "learning_rate": 5e-4},
    "scst": {"steps": 24_000, "batch_size": 48, "learning_rate": 5e-5},
    "damsm": {"steps": 120_000, "batch_size": 48},
    "gan": {"steps": 425_000, "batch_size": 32, "learning_rate": 2e-4},
    "turbo": {"steps": 18_000, "batch_size": 32, "unlabelled_ratio": 3, "learning_rate": 5e-5},
}

PRESETS: dict[str, Preset] = {"smoke": _SMOKE, "demo": _DEMO, "laptop": {}, "paper": _PAPER}

# What the PS3 job changes on top.
PS3_PRESETS: dict[str, Preset] = {
    "smoke": {
        "ps3": {"steps": 12, "batch_size": 16},
        "predictor": {"steps": 20},
    },
    "demo": {
        "ps3": {"steps": 300, "learning_rate": 2e-3},
        "completion": {"min_words": 7},
    },
    "paper": {
        "actor_gpus": 0.25,
        "min_object_size": 0.0,
        "backbone": {"name": "resnet101.a1_in1k", "size": 448, "grid": 6},
        "captioner": {"kind": "updown", "hidden": 1000, "attention": 512},
        "rule": {"require_new": False, "forbid_absent": False},
        "completion": {"min_words": 0, "noise": 0.0, "beam_size": 5, "block_repeats": False},
        "ps3": {
            "steps": 5000,
            "batch_size": 100,
            "learning_rate": 1e-3,
            "weight_decay": 0.0,
            "partial_share": 0.5,
            "optimiser": "sgd",
            "contrast": 0.0,
            "balance": False,
        },
        "predictor": {"steps": 10_000},
    },
}

# What a frozen drawing model changes on top. The schedule suits about 1,000 captioned photos.
FROZEN_PRESETS: dict[str, Preset] = {
    "demo": {"turbo": {"steps": 300}},
    "laptop": {
        "backbone": {"name": SIGLIP},
        "xe": {"steps": 600},
        "picks": {"samples": 24, "temperature": 0.6},
        "turbo": {"steps": 600, "batch_size": 16, "unlabelled_ratio": 3, "learning_rate": 1.5e-3},
    },
}
