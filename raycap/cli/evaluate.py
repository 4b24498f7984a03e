"""`raycap evaluate` and `raycap export`."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from raycap.cli.options import Commands, add_command, add_settings, positive, request
from raycap.data.prepared import PreparedData
from raycap.data.record import DRAWN_VALIDATION, Record, Split
from raycap.data.settings import DataSettings
from raycap.engine.datasets import DataSet, data_notes, open_data, texts_of
from raycap.errors import InputError
from raycap.files import file_fingerprint, fingerprint, read_json, write_json
from raycap.locations import Location, location, matching
from raycap.recipes.settings import JobSettings
from raycap.runs.folder import check_unused
from raycap.runs.home import home
from raycap.runs.split import read_split

if TYPE_CHECKING:
    from raycap.models.trained import TrainedModel

_MARK = "evaluation.json"
_FORMAT = 1
_SPLITS: tuple[Split, ...] = ("train", "val", "test")


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "evaluate", evaluate)
    parser.add_argument("model", help="A run, its `model` folder, or a pretrained model on the hub.")
    parser.add_argument("data", help="Photos with captions or labels, in any form that a job reads.")
    parser.add_argument(
        "--out", metavar="FOLDER", help="For the captions, scores and report. By default in the run."
    )
    parser.add_argument(
        "--split",
        choices=("all", *_SPLITS),
        help="By default the data's test or else validation photos, and all where it names neither.",
    )
    parser.add_argument(
        "--controls", action="store_true", help="Score the run's controls too, with intervals."
    )
    parser.add_argument("--beam-size", type=positive, help="By default the model's own.")
    parser.add_argument(
        "--wording", metavar="FILE", help="How labels that the model was not taught are worded."
    )
    parser.add_argument("--java", action="store_true", help="Add METEOR and SPICE.")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--threads", type=positive, help="The most CPU threads.")
    add_settings(parser, DataSettings, only=("max_", "photo_column", "caption_column", "label_column"))
    parser = add_command(commands, "export", export)
    parser.add_argument("model", help="A run on a pretrained base, or its `model` folder.")
    parser.add_argument("out", metavar="FOLDER", help="A new or empty folder.")


def evaluate(arguments: Namespace) -> None:
    """Caption a data set and score the captions, for each label too."""
    data = open_data(request(arguments, data=arguments.data).resolve(JobSettings, "laptop"), captioned=False)
    splits = _chosen_splits(data, arguments.split)
    photos = [texts for split in splits for texts in texts_of(data, split) if texts.captions or texts.labels]
    if not photos:
        raise InputError(
            f"{arguments.data}: no photo has a caption or a label to score against; try `raycap caption`."
        )
    out = _out_folder(arguments)
    lines = [
        *(note for note in data_notes(data) if note != DRAWN_VALIDATION or len(splits) == 1),
        f"{len(photos):,} photos, from {'all splits' if len(splits) > 1 else splits[0]}",
    ]
    known = read_split(location(arguments.model))
    if known and (seen := len(set(known.trained_on).intersection(texts.id for texts in photos))):
        lines.append(
            f"{seen:,} of them are named as photos that the model learnt from, so the scores may flatter it"
        )
    print("\n".join(lines), flush=True)

    from rich.console import Console

    from raycap.evaluation.data_set import Evaluation
    from raycap.evaluation.table import as_text, comparison_table
    from raycap.inference import forms_for
    from raycap.runs.events import Progress
    from raycap.runs.terminal import Terminal

    models, terminal, done = _models(arguments), Terminal(Console(file=sys.stderr)), 0
    forms = forms_for(
        models["final"], {label for texts in photos for label in texts.labels}, arguments.wording
    )

    def count(record: Record, problem: str) -> None:
        nonlocal done
        done += 1
        if problem:
            terminal.say(f"raycap: skipped {record.id}: {problem}.")
        terminal.show(Progress("captions", done, len(photos)))

    try:
        evaluation = Evaluation.of(models, _records(data, splits), forms, count)
    finally:
        terminal.end_bar()
    results = {
        name: evaluation.truth.scores(own, arguments.java) for name, own in evaluation.captions.items()
    }
    scores = {name: own.values for name, own in results.items()}
    write_json(
        out / _MARK, {"format": _FORMAT, "model": arguments.model, "data": arguments.data, "splits": splits}
    )
    evaluation.write(out, f"raycap evaluate: {arguments.data}", scores, _records(data, splits))
    print(comparison_table(scores))
    if by_label := evaluation.truth.by_label(evaluation.captions["final"]):
        names = list(dict.fromkeys(name for row in by_label.values() for name in row))
        rows = [
            [label, *(round(row[name], 2) if name in row else "-" for name in names)]
            for label, row in by_label.items()
        ]
        print("\n" + as_text([["label", *names], *rows]))
    print("\n".join([*results["final"].notes, *evaluation.findings(), f"Report: {out / 'report.html'}"]))


def export(arguments: Namespace) -> None:
    """Write a model on a pretrained base as a folder that plain transformers loads."""
    check_unused(out := location(arguments.out))
    from raycap.models.export import export

    export(location(arguments.model), out)
    print(f"Wrote {out}; its README.md shows how to caption with it")


def _chosen_splits(data: DataSet, asked: Split | Literal["all"] | None) -> list[Split]:
    if asked:
        return list(_SPLITS) if asked == "all" else [asked]
    is_drawn = not isinstance(data, PreparedData) and data.validation_is_drawn
    held_out: list[Split] = ["test"] if is_drawn else ["test", "val"]
    for split in held_out:
        if any(texts.captions or texts.labels for texts in texts_of(data, split)):
            return [split]
    return list(_SPLITS)


def _records(data: DataSet, splits: list[Split]) -> Iterator[Record]:
    if isinstance(data, PreparedData):
        shards = (shard for shard in data.shards if shard.split in splits)
        rows = (
            row
            for shard in shards
            for row in shard.read(["id", "image", "split", "captions", "labels"]).to_pylist()
        )
        records = (Record(**row) for row in rows)
    else:
        records = (record for record in data.records if record.split in splits)
    return (record for record in records if record.captions or record.labels)


def _out_folder(arguments: Namespace) -> Location:
    """It may hold an earlier evaluation, and nothing else."""
    run, data = location(arguments.model), location(arguments.data)
    parent = (
        run / "evaluations"
        if (run / "config.yaml").is_file()
        else home() / "evaluations" / fingerprint(arguments.model)
    )
    out = (
        location(arguments.out)
        if arguments.out
        else parent / f"{data.name}-{fingerprint([str(data), arguments.split])[:4]}"
    )
    if not ((out / _MARK).is_file() and read_json(out / _MARK).get("format") == _FORMAT):
        check_unused(out)
    return out


def _models(arguments: Namespace) -> dict[str, "TrainedModel"]:
    """The controls, and last the run's own."""
    from dataclasses import replace

    import torch

    from raycap.inference import chosen_device, load_model
    from raycap.models.trained import WEIGHTS, model_folder

    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    run, device = location(arguments.model), chosen_device(arguments.device)
    controls = matching(run, "model-*") if arguments.controls and run.is_dir() else []
    if arguments.controls and not controls:
        raise InputError(f"{run}: holds no control; give a run that trained one, or leave out --controls.")
    sources = {folder.name.removeprefix("model-"): str(folder) for folder in controls} | {
        "final": arguments.model
    }
    models = {name: load_model(source, device) for name, source in sources.items()}
    for name, model in models.items() if arguments.beam_size else ():
        search = model.blueprint.search.model_copy(update={"beam_size": arguments.beam_size})
        models[name] = replace(model, blueprint=model.blueprint.model_copy(update={"search": search}))
    for folder in controls:  # one that beat the run's own model became it
        if file_fingerprint(folder / WEIGHTS) == file_fingerprint(model_folder(run) / WEIGHTS):
            models[folder.name.removeprefix("model-")] = models["final"]
    return models
