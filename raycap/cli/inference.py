"""`raycap caption` and `raycap draw`. They need the model folder alone, and never start Ray."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from raycap.cli.constraints import Constraints, add_constraint_options
from raycap.cli.options import Commands, add_command, positive
from raycap.errors import InputError
from raycap.files import local_path, writing
from raycap.locations import location

if TYPE_CHECKING:
    import torch
    from PIL import Image

    from raycap.models.trained import TrainedModel

_BATCH = 8


def add_commands(commands: Commands) -> None:
    captioning, drawing = add_command(commands, "caption", caption), add_command(commands, "draw", draw)
    for parser in (captioning, drawing):
        parser.add_argument("model", help="The `model` folder of a run.")
        parser.add_argument("--seed", type=int, default=0, help="Seeds what is sampled.")
        parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    captioning.add_argument("photos", nargs="+", help="Photos, or folders of them.")
    captioning.add_argument("--out", metavar="FILE.json", help="Write COCO results, with file names for ids.")
    captioning.add_argument(
        "--attention", metavar="FOLDER", help="Write a picture of where Up-Down looks for each word."
    )
    captioning.add_argument(
        "--features", help="The photos' bottom-up features, for a model that learnt from such."
    )
    how = captioning.add_mutually_exclusive_group()
    how.add_argument("--beam-size", type=positive, help="By default the model's own; 1 is greedy decoding.")
    how.add_argument(
        "--sample", action="store_true", help="Sample a caption instead of searching for the best."
    )
    add_constraint_options(captioning)
    drawing.add_argument("text", help="What to draw.")
    drawing.add_argument("--out", required=True, metavar="FILE.png")
    drawing.add_argument("--count", type=positive, default=1, help="Drawings, side by side.")


def caption(arguments: Namespace) -> None:
    """Caption photos."""
    from raycap.data.images import find_photos
    from raycap.data.results import write_results

    paths = [local_path(text) for text in arguments.photos]
    files = find_photos(paths)
    out = _output(arguments.out, {".json"}) if arguments.out else None
    constraints = Constraints.read(arguments)
    model = _load(arguments)
    search = model.blueprint.search
    search = search.model_copy(update={"beam_size": arguments.beam_size or search.beam_size})
    automaton = constraints and constraints.within(model.vocabulary, search.max_words)
    features_of = _feature_source(model, arguments.features)
    alone = len(paths) == 1 and paths[0].is_file()
    photos, captions = _readable(files, alone), {}
    while batch := dict(islice(photos, _BATCH)):
        features = features_of(batch)
        texts = (
            model.complete_features(features, [automaton] * len(batch), search)
            if automaton
            else model.caption_features(features, search, arguments.sample)
        )
        for name, own, text in zip(batch, features, texts, strict=True):
            if text is None:
                raise InputError(
                    f"{files[name]}: the model's search settings rule out every accepted caption."
                )
            if arguments.attention:
                _write_attention(
                    model, batch[name], own, text, local_path(arguments.attention) / f"{name}.png"
                )
            captions[name] = text
            if not out:
                print(text if alone else f"{name}\t{text}")
    if not captions:
        raise InputError(f"None of the {len(files)} photos can be read; check the files.")
    if out:
        write_results(out, captions)
        print(f"Wrote {len(captions):,} captions to {out}")


def draw(arguments: Namespace) -> None:
    """Draw a sentence."""
    from PIL import Image

    from raycap.data.images import SUFFIXES
    from raycap.text.tokenizer import tokenize

    out = _output(arguments.out, SUFFIXES)
    model = _load(arguments)
    words = tokenize(arguments.text)
    unknown = [word for word in words if word not in model.vocabulary]
    if len(unknown) == len(words):
        raise InputError(
            f"The model knows no word of {arguments.text!r}; use words from its training captions."
        )
    if unknown:
        _warn(f"the model does not know {', '.join(dict.fromkeys(unknown))}")
    if len(words) > model.blueprint.search.max_words:
        _warn(f"the model reads the first {model.blueprint.search.max_words} words alone")
    seeds = [f"{arguments.seed}-{index}" for index in range(arguments.count)]
    pixels = model.draw([arguments.text] * arguments.count, seeds).transpose(0, 1).flatten(1, 2)
    with writing(out) as scratch:
        Image.fromarray(pixels.cpu().numpy()).save(scratch, Image.registered_extensions()[out.suffix.lower()])
    print(f"Wrote {out}")


def _feature_source(
    model: "TrainedModel", given: str | None
) -> Callable[[dict[str, "Image.Image"]], "torch.Tensor"]:
    import torch

    from raycap.data.bottom_up import BottomUp

    if not given:
        return lambda photos: model.features(list(photos.values()))
    if model.backbone:
        raise InputError("This model makes its own features; leave out --features.")
    source = BottomUp.open(local_path(given))

    def read(photos: dict[str, "Image.Image"]) -> torch.Tensor:
        regions = [torch.tensor(source.place(name).read(model.blueprint.channels)) for name in photos]
        return torch.nn.utils.rnn.pad_sequence(regions, batch_first=True).half().float().to(model.device)

    return read


def _write_attention(
    model: "TrainedModel", photo: "Image.Image", features: "torch.Tensor", text: str, path: Path
) -> None:
    from raycap.evaluation.attention import attention_maps, attention_picture

    picture = attention_picture(photo, text, attention_maps(model, features, text))
    with writing(path) as scratch:
        picture.save(scratch, "PNG")


def _readable(files: dict[str, Path], alone: bool) -> Iterator[tuple[str, "Image.Image"]]:
    from raycap.data.images import UnreadableImageError, open_image

    for name, file in files.items():
        try:
            yield name, open_image(file)
        except UnreadableImageError as error:
            if alone:
                raise InputError(f"{file}: {error}; give a whole JPEG, PNG or WebP file.") from None
            _warn(f"skipped {file}: {error}")


def _output(text: str, suffixes: set[str] | frozenset[str]) -> Path:
    path = local_path(text)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"{path}: give --out a file name that ends in {' or '.join(sorted(suffixes))}.")
    return path


def _load(arguments: Namespace) -> "TrainedModel":
    import torch

    from raycap.models.trained import TrainedModel

    on_gpu = arguments.device != "cpu" and torch.cuda.is_available()
    if arguments.device == "cuda" and not on_gpu:
        raise InputError("--device is cuda, but this machine has no GPU; give --device cpu.")
    model = TrainedModel.load(location(arguments.model), "cuda" if on_gpu else "cpu")
    torch.manual_seed(arguments.seed % 2**63)
    return model


def _warn(text: str) -> None:
    print(f"raycap: {text}.", file=sys.stderr)
