"""`raycap caption` and `raycap draw`. They need the model folder alone."""

import sys
import warnings
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from raycap.cli.captions import print_captions, write_captions
from raycap.cli.constraints import Constraints, add_constraint_options
from raycap.cli.inspect import add_column_options, column_settings
from raycap.cli.options import Commands, add_command, positive
from raycap.decoding.automata import Automaton
from raycap.decoding.settings import MAX_BEAM_SIZE, SearchSettings
from raycap.errors import InputError
from raycap.files import local_path, writing
from raycap.locations import Location, location

if TYPE_CHECKING:
    import torch
    from PIL import Image

    from raycap.inference import Captioned, Tags
    from raycap.models.trained import TrainedModel


def add_commands(commands: Commands) -> None:
    captioning, drawing = add_command(commands, "caption", caption), add_command(commands, "draw", draw)
    for parser in (captioning, drawing):
        parser.add_argument(
            "model", help="A run or its `model` folder; for captions, also a pretrained model on the hub."
        )
        parser.add_argument("--seed", type=int, default=0, help="Seeds what is sampled.")
        parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
        parser.add_argument("--threads", type=positive, help="The most CPU threads of each process.")
    captioning.add_argument("photos", nargs="+", help="Photos, or folders of them; paths or URIs.")
    captioning.add_argument(
        "--out",
        metavar="FILE",
        help="Write .json (COCO results), .csv or .parquet, with file names for ids; or .html, a page on "
        "which to correct the least trusted captions.",
    )
    captioning.add_argument(
        "--confidence", action="store_true", help="Add how far each caption can be trusted, from 0 to 1."
    )
    captioning.add_argument(
        "--overwrite", action="store_true", help="Replace the --out file even if raycap did not write it."
    )
    captioning.add_argument("--workers", type=positive, help="Caption on Ray Data, with this many processes.")
    captioning.add_argument(
        "--attention", metavar="FOLDER", help="Write a picture of where Up-Down looks for each word."
    )
    captioning.add_argument(
        "--features", help="The photos' bottom-up features, for a model that learnt from such."
    )
    how = captioning.add_mutually_exclusive_group()
    how.add_argument("--beam-size", type=_beam_size, help="By default the model's own; 1 is greedy decoding.")
    how.add_argument(
        "--sample", action="store_true", help="Sample a caption instead of searching for the best."
    )
    captioning.add_argument("--prompt", help="The instruction for a pretrained model that is used as it is.")
    captioning.add_argument(
        "--tags",
        metavar="TABLE|folders",
        help="Put each photo's own tags into its caption: from a table, or its folder's name.",
    )
    captioning.add_argument(
        "--wording", metavar="FILE", help="How tags are worded: lines such as `tenniscourt, tennis court`."
    )
    add_column_options(captioning, "photo", "label")
    add_constraint_options(captioning)
    drawing.add_argument("text", help="What to draw.")
    drawing.add_argument("--out", required=True, metavar="FILE.png")
    drawing.add_argument("--count", type=positive, default=1, help="Drawings, side by side.")


def caption(arguments: Namespace) -> None:
    """Caption photos."""
    from raycap.data.caption_rows import PAGE
    from raycap.data.images import find_photos
    from raycap.data.results import OUTPUT_SUFFIXES

    files = find_photos([location(text) for text in arguments.photos])
    out = _output(arguments.out, OUTPUT_SUFFIXES | {PAGE}) if arguments.out else None
    arguments.confidence |= bool(out and out.suffix.lower() == PAGE)
    if arguments.workers and (arguments.attention or arguments.features or arguments.sample):
        raise InputError("--attention, --features and --sample work in one process; leave out --workers.")
    constraints = Constraints.read(arguments)
    captioned = partial(_captioned, arguments, constraints, _read_tags(arguments, files))
    if out:
        count = write_captions(arguments, captioned, files, out)
    else:
        count = print_captions(arguments, captioned, files, alone=_is_one_file(arguments))
    if not count:
        raise InputError(f"None of the {len(files)} photos can be read; check the files.")
    if out:
        print(f"Wrote {count:,} captions to {out}")


def _read_tags(arguments: Namespace, files: dict[str, Location]) -> dict[str, tuple[str, ...]]:
    if not arguments.tags:
        if arguments.wording:
            raise InputError("--wording says how tags are worded; give --tags too.")
        return {}
    if arguments.sample:
        raise InputError("--sample cannot keep to --tags; leave it out.")
    from raycap.data.tags import read_tags

    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        tags = read_tags(arguments.tags, files, column_settings(arguments))
    for note in notes:
        _warn(str(note.message))
    if len(tags) < len(files):
        _warn(f"{len(files) - len(tags):,} of {len(files):,} photos have no tag, and are captioned freely")
    return tags


def _captioned(
    arguments: Namespace,
    constraints: Constraints | None,
    tags: dict[str, tuple[str, ...]],
    files: dict[str, Location],
) -> Generator["Captioned", None, None]:
    """An answer for each file, as soon as it is there."""
    if not files:
        return
    from raycap.inference import tag_forms

    model = _load(arguments, on_cpu=bool(arguments.workers))
    search = model.blueprint.search
    search = search.model_copy(update={"beam_size": arguments.beam_size or search.beam_size})
    automaton = constraints.within(model.vocabulary, search.max_words) if constraints else None
    source = _on_ray if arguments.workers else _here
    forms = tag_forms(model, tags, arguments.wording) if tags else {}
    with closing(source(arguments, model, files, search, automaton, forms)) as answers:
        for answer in answers:
            if answer.problem and _is_one_file(arguments):
                fix = "give fewer" if "tags" in answer.problem else "give a whole JPEG, PNG or WebP file"
                raise InputError(f"{files[answer.name]}: {answer.problem}; {fix}.")
            yield answer


def _is_one_file(arguments: Namespace) -> bool:
    return len(arguments.photos) == 1 and location(arguments.photos[0]).is_file()


def _here(
    arguments: Namespace,
    model: "TrainedModel",
    files: dict[str, Location],
    search: SearchSettings,
    automaton: Automaton | None,
    tags: "Tags",
) -> Generator["Captioned", None, None]:
    from raycap.inference import answers, in_batches, with_confidence

    features_of = _feature_source(model, arguments.features)
    for photos, unreadable in in_batches(files):
        yield from unreadable
        if photos:
            features = features_of(photos)
            found = answers(model, list(photos), features, search, automaton, tags, arguments.sample)
            found = with_confidence(model, features, found) if arguments.confidence else found
            for answer, own in zip(found, features, strict=True):
                if arguments.attention and not answer.problem:
                    path = local_path(arguments.attention) / f"{answer.name}.png"
                    _write_attention(model, photos[answer.name], own, answer.text, path)
                yield answer


def _on_ray(
    arguments: Namespace,
    model: "TrainedModel",
    files: dict[str, Location],
    search: SearchSettings,
    automaton: Automaton | None,
    tags: "Tags",
) -> Generator["Captioned", None, None]:
    from raycap.cluster.connection import connected
    from raycap.cluster.settings import ClusterSettings
    from raycap.runs.home import local_home
    from raycap.runs.terminal import quiet_terminal

    settings = ClusterSettings(workers=arguments.workers, device=arguments.device, threads=arguments.threads)
    with quiet_terminal(local_home() / "cache/logs/caption.log"), connected():
        from raycap.cluster.captioning import caption_as_they_come

        source = location(arguments.model) if location(arguments.model).exists() else arguments.model
        yield from caption_as_they_come(
            source, files, search, automaton, settings, tags, arguments.prompt, arguments.confidence
        )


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


def _beam_size(text: str) -> int:
    if positive(text) > MAX_BEAM_SIZE:
        raise ArgumentTypeError(f"{text} is above {MAX_BEAM_SIZE}, and 3 to 10 beams find the best captions")
    return int(text)


def _output(text: str, suffixes: set[str] | frozenset[str]) -> Location:
    path = location(text)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"{path}: give --out a file name that ends in {' or '.join(sorted(suffixes))}.")
    return path


def _load(arguments: Namespace, on_cpu: bool = False) -> "TrainedModel":
    import torch

    from raycap.inference import chosen_device, load_model

    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    device = chosen_device("cpu" if on_cpu else arguments.device)
    model = load_model(arguments.model, device, getattr(arguments, "prompt", None))
    torch.manual_seed(arguments.seed % 2**63)
    return model


def _warn(text: str) -> None:
    print(f"raycap: {text}.", file=sys.stderr)
