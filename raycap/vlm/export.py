"""A model on a pretrained base as a folder that transformers loads, with no raycap and no peft."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoImageProcessor

from raycap.decoding import prior as mixing
from raycap.errors import InputError
from raycap.files import write_json, writing
from raycap.locations import Location
from raycap.models.folder import WEIGHTS, model_folder, read_config
from raycap.models.hub import HubModel, is_folder
from raycap.models.weights import read_tensors
from raycap.tagging import prior, retrieval, tagger
from raycap.tagging.names import Naming, Prediction, as_the_subject
from raycap.tagging.siglip import ImageEncoder
from raycap.text.facts import columns_in
from raycap.vlm import export_readme
from raycap.vlm import prior as weighing
from raycap.vlm.config import VlmConfig
from raycap.vlm.loading import can_share_prefix
from raycap.vlm.network import FrozenBase, lora_config, quantisation_config
from raycap.vlm.processor import (
    image_mark,
    longest_side,
    processor_of,
    square_side,
    tokenizer_of,
    tokenizer_options,
)

_TOKENS_OF_A_LOOP = 8
"""`generate` counts tokens where raycap counts words, so it bars only what is surely a loop."""


def exportable_config(run: Location) -> VlmConfig:
    config = read_config(run)
    if not isinstance(config, VlmConfig):
        raise InputError(f"{run}: is a small captioner, which transformers cannot load; use MLflow.")
    return config


def export(run: Location, out: Location, with_captions: bool = False) -> None:
    config = exportable_config(run)
    if not with_captions:
        config = config.model_copy(update={"prior": None})
    weights = model_folder(run) / WEIGHTS
    frozen = _with_adapter_merged(config, weights)
    _set_generation_config(frozen.model.generation_config, config)

    with writing(out) as folder:
        frozen.model.save_pretrained(folder)
        processor_of(config.base).save_pretrained(folder)
        readme = _plain_readme(frozen, config)
        if config.needed_siglip and (config.naming or config.prior):
            readme += export_readme.SIGLIP.format(
                siglip=_save_siglip(config.needed_siglip, folder), prompt=config.base.prompt
            )
        if config.naming:
            save_file(read_tensors(weights, tagger.STORED_AS), folder / "tagger.safetensors")
            write_json(folder / "names.json", _name_entries(config.naming, config))
            readme += export_readme.NAMES.format(sharpness=tagger.SHARPNESS)
        if config.prior:
            save_file(read_tensors(weights, retrieval.STORED_AS), folder / "lookup.safetensors")
            write_json(folder / "captions.json", _caption_entries(config.prior, config))
            readme += _prior_readme(config.prior)
        (folder / "README.md").write_text(readme, encoding="utf-8")


def _with_adapter_merged(config: VlmConfig, weights: Location) -> FrozenBase:
    """In float32, since bfloat16 would round much of the adapter away."""
    from peft import LoraModel

    frozen = FrozenBase(config.base, torch.device("cpu"), "float32")
    if quantisation_config(config.base):
        frozen.model.dequantize(torch.float32)

    # peft changes the text model in place.
    with_adapter = LoraModel(frozen.text_model, lora_config(config.base), adapter_name="default")
    adapter = read_tensors(weights, "captioner")
    loaded = frozen.text_model.load_state_dict(adapter, strict=False)
    lacks_some = any(".lora_" in name for name in loaded.missing_keys)
    if loaded.unexpected_keys or lacks_some:
        raise InputError(f"{weights}: its weights do not fit the model; restore its whole folder.")
    with_adapter.merge_and_unload()
    return frozen


def _set_generation_config(generation_config: Any, config: VlmConfig) -> None:
    """So that a plain `generate` searches as raycap does."""
    search = config.search
    generation_config.update(
        eos_token_id=tokenizer_of(config.base).hub_end_id,
        forced_eos_token_id=None,
        max_new_tokens=search.max_words,
        num_beams=search.beam_size,
        no_repeat_ngram_size=_TOKENS_OF_A_LOOP,
        repetition_penalty=None,
        do_sample=False,
        temperature=None,
        top_p=None,
        top_k=None,
    )
    if search.beam_size > 1:
        generation_config.update(length_penalty=search.length_penalty)


def _plain_readme(frozen: FrozenBase, config: VlmConfig) -> str:
    base = config.base
    if square_side(base):
        sizing = f"resize(({square_side(base)}, {square_side(base)}))"
    elif base.picture_size or not can_share_prefix(base):
        sizing = f"copy()\npicture.thumbnail(({longest_side(base)}, {longest_side(base)}))"
    else:
        sizing = "copy()"

    mark = image_mark(base)
    with_plain_text = export_readme.WITH_PLAIN_TEXT.format(
        text=f"{mark!r} + instruction" if mark else "instruction"
    )
    ids_name = "input_ids"
    if frozen.model.config.is_encoder_decoder:
        ids_name = "decoder_input_ids"
        making_inputs = with_plain_text + export_readme.OPENING_FOR_THE_DECODER.format(
            start=frozen.decoder_start_ids
        )
    elif processor_of(base).chat_template:
        making_inputs = export_readme.WITH_A_CHAT_TEMPLATE.format(options=tokenizer_options(base))
    else:
        making_inputs = with_plain_text + export_readme.NO_OPENING

    readme = export_readme.README.format(
        name=Path(base.name).name if is_folder(base.name) else base.name,  # no path of the user's
        revision=base.revision,
        prompt=base.prompt,
        sizing=sizing,
        writing=making_inputs,
        ids=ids_name,
    )
    in_the_prompt = [column for column in columns_in(base.prompt) if column in config.facts.columns]
    if in_the_prompt:
        readme += f"\nReplace each name in braces with the photo's fact: {', '.join(in_the_prompt)}.\n"
    if config.facts.attributes:
        examples = [(config.attribute_values.get(column) or ("",))[0] for column in config.facts.columns]
        readme += export_readme.ATTRIBUTES.format(prompt=config.prompt(examples))
    return readme


def _save_siglip(siglip: HubModel, folder: Path) -> str:
    """Returns the arguments that load it, as code. Only one from the user's own disk comes along."""
    if not is_folder(siglip.name):
        return f"{siglip.name!r}, revision={siglip.revision!r}"
    ImageEncoder(siglip, torch.device("cpu")).network.save_pretrained(folder / "siglip")
    image_processor = AutoImageProcessor.from_pretrained(siglip.name, trust_remote_code=False)
    image_processor.save_pretrained(folder / "siglip")
    return 'f"{folder}/siglip"'


def _name_entries(naming: Naming, config: VlmConfig) -> list[dict[str, object]]:
    """In the order of the tagger's columns."""
    entries: list[dict[str, object]] = []
    for key, name in naming.names.items():
        opening = ""
        if naming.is_subject:
            subject, *_ = as_the_subject(name.with_its_kind[-1:] or name.phrases, config.openings)
            opening = tokenizer_of(config.base).answer_start + subject
        entry: dict[str, object] = {
            "name": name.label,
            "prompt": naming.prompt_with_names(config.base.prompt, Prediction((key,))),
            "opening": opening,
            "barred": [] if name.is_ordinary else [f" {phrase}" for phrase in name.phrases],
        }
        entries.append(entry)
    return entries


def _caption_entries(stored: prior.Prior, config: VlmConfig) -> list[dict[str, object]]:
    """With the base's own ids, and null for those of a gap."""
    tokenizer = tokenizer_of(config.base)
    return [
        {
            "text": caption,
            "names": config.names_in(caption),
            "ids": [
                None if token is None else tokenizer.swapped(token)
                for token in tokenizer.encode_with_gaps(caption)
            ],
        }
        for caption in stored.captions
    ]


def _prior_readme(stored: prior.Prior) -> str:
    return export_readme.PRIOR.format(
        share=stored.share,
        near_copy=prior.OF_A_NEAR_COPY,
        unlike=prior.LIKE_PHOTOS[0],
        like=prior.LIKE_PHOTOS[1],
        sharpness=retrieval.SHARPNESS,
        least_vote=weighing.LEAST_VOTE,
        without_its_name=weighing.WITHOUT_ITS_NAME,
        most=weighing.CAPTIONS_OF_A_PHOTO,
        shortest=mixing.SHORTEST_CONTEXT,
        longest=mixing.LONGEST_CONTEXT,
        context_weight=mixing.CONTEXT_WEIGHT,
        doubt=mixing.DOUBT,
    )
