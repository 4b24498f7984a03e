"""`raycap caption --fill`: caption the rows of a table whose cell in one column is empty."""

import os
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from rich.console import Console

from raycap.cli.arguments import output_file
from raycap.cli.caption_output import beside_ray, job_fingerprint, with_progress
from raycap.cli.inference import captioner_for
from raycap.cli.inference_settings import CaptionInputs, CaptionSettings
from raycap.data.annotations import ANNOTATIONS, read_annotations_of
from raycap.data.filling.catalogue import Catalogue, CatalogueReader, Item
from raycap.data.filling.target import Draft, Target
from raycap.data.readers.cells import text_of
from raycap.data.readers.filled_cells import FilledCell, FilledCells
from raycap.data.record import some_names
from raycap.data.settings import DataSettings
from raycap.engine.request import option_name
from raycap.errors import InputError, Say
from raycap.evaluation.attributes import attribute_values
from raycap.files import fingerprint
from raycap.locations import Location, location, stamps
from raycap.models.folder import model_folder
from raycap.runs.journal import Journal, blamed_on, open_journal
from raycap.runs.terminal import Terminal
from raycap.text.phrases import counted, counted_subject

_NOT_WITH_FILL = ("facts", "tags", "sidecars", "confidence", "checked", "precision")


def fill(settings: CaptionSettings, inputs_without_facts: CaptionInputs) -> None:
    table, out = _checked_paths(settings)
    reader = CatalogueReader(
        table,
        settings.fill or "",
        DataSettings(photo_column=settings.photo_column),
        facts=settings.fact_columns,
        optional=attribute_values(settings.run),
    )
    job = job_fingerprint(settings, inputs_without_facts, out)

    with open_journal(out) as journal, beside_ray(sys.stderr, settings.workers) as stderr:
        terminal = Terminal(Console(file=stderr))
        target = Target(reader, table, out, settings.overwrite)
        draft = target.draft()
        draft.catalogue.filled({})  # fails now where a new column could not be added later
        _report_on_table(draft, terminal.say)

        tasks = _by_task(draft.open_items, job)
        texts = {task: text for task, text, *_ in journal.entries() if task in tasks}
        if texts:
            terminal.say(f"Going on after {len(texts):,} of {len(tasks):,} captions")
        try:
            _caption(settings, inputs_without_facts, tasks, texts, journal, terminal)
        except BaseException:
            if texts:
                journal.flush()
                _write(target, job, texts, settings, terminal.say)
                terminal.say(f"{len(texts):,} of {len(tasks):,} captions are kept; the same command goes on")
            raise
        summary, has_every_text = _write(target, job, texts, settings, terminal.say)
        if has_every_text:
            journal.clear()
    print(summary)


def _checked_paths(settings: CaptionSettings) -> tuple[Location, Location]:
    """The table, and the file to write, which may be the same."""
    for name in _NOT_WITH_FILL:
        if getattr(settings, name):
            raise InputError(f"{option_name(name)} does not go with --fill; leave it out.")
    if len(settings.photos) != 1:
        raise InputError("--fill takes one table in place of the photos, and finds them beside or below it.")
    table = location(settings.photos[0])
    out = table
    if settings.out and table.is_file():
        out = output_file(settings.out, {table.suffix.lower()})
    if settings.overwrite and out == table:
        raise InputError("--fill replaces no text; leave out --overwrite, and empty the cells to do again.")
    if isinstance(out, Path) and out.exists() and not os.access(out, os.W_OK):
        raise InputError(f"{out}: is read-only; give another --out.")
    return table, out


def _report_on_table(draft: Draft, say: Say) -> None:
    table = draft.catalogue.file.table
    for note in table.notes:
        say(f"raycap: {table.path}: {note}.")
    without_photo = [item.photo or item.row.place for item in draft.open_items if not item.file]
    if without_photo:
        rows_have = counted_subject(len(without_photo), "row", "has", "have")
        say(f"raycap: {rows_have} no photo that is here: {some_names(without_photo)}.")


def _by_task(items: Sequence[Item], job: str) -> dict[str, list[Item]]:
    """Group the rows that get one caption, under a hash of all that the caption depends on."""
    file_stamps = stamps(item.file for item in items if item.file)
    tasks = defaultdict(list)
    for item in items:
        if item.file:
            stamp = list(file_stamps.get(item.file, ()))
            tasks[fingerprint([job, str(item.file), stamp, item.facts])].append(item)
    return dict(tasks)


def _caption(
    settings: CaptionSettings,
    inputs: CaptionInputs,
    tasks: Mapping[str, Sequence[Item]],
    texts: dict[str, str],
    journal: Journal,
    terminal: Terminal,
) -> None:
    """Add the caption of each task to `texts` and the journal, as soon as it is there."""
    task_of_name: dict[str, str] = {}
    files = {}
    facts = {}
    for task, (item, *_) in tasks.items():
        if task in texts or not item.file:
            continue
        # Variants of a product may share their photo, and differ in their facts.
        name = f"{item.photo_id} ({item.row.place})" if item.photo_id in files else item.photo_id
        task_of_name[name] = task
        files[name] = item.file
        facts[name] = item.facts
    if not files:
        return

    generate = captioner_for(settings, inputs._replace(facts=facts))
    with closing(with_progress(generate, files, len(tasks), terminal)) as captions:
        for caption in captions:
            task, text = task_of_name[caption.name], caption.text.strip()
            journal.add([task, text])
            texts[task] = text
    if not texts:
        terminal.say("raycap: none of the photos that lack a text can be captioned.")


def _write(
    target: Target, job: str, texts: Mapping[str, str], settings: CaptionSettings, say: Say
) -> tuple[str, bool]:
    """Return a summary, and whether the file could hold every text."""
    draft = target.draft()  # read again, since a person may have saved a change meanwhile
    catalogue = draft.catalogue
    filled: list[tuple[Item, str]] = []
    places_by_obstacle = defaultdict(list)
    for task, items in _by_task(draft.open_items, job).items():
        text = texts.get(task)
        if not text:
            continue
        for item in items:
            if obstacle := catalogue.file.obstacle(item.row, catalogue.column, text):
                places_by_obstacle[obstacle].append(item.row.place)
            else:
                filled.append((item, text))

    with blamed_on(target.path):
        _mark(target.marks, catalogue, [catalogue.cell_of(item, text) for item, text in filled], settings.run)
        target.write(draft, {item.row.line: text for item, text in filled})

    for obstacle, places in places_by_obstacle.items():
        say(f"raycap: not filled, {some_names(places)}: {obstacle}, and run the command again.")
    column = f"the new column {catalogue.new_name}" if catalogue.new_name else settings.fill
    kept = len(catalogue.items) - len(draft.open_items)
    summary = f"Filled {counted(len(filled), 'cell')} of {column} in {target.path}, and kept {kept:,}"
    if still_empty := len(draft.open_items) - len(filled):
        summary += f"; {still_empty:,} {'stays' if still_empty == 1 else 'stay'} empty"
    return summary, not places_by_obstacle


def _mark(marks: FilledCells, catalogue: Catalogue, cells: Sequence[FilledCell], model: str) -> None:
    """A model may repeat a person's text for the same photo. A mark must not take it from them."""
    written = {(cell.file, cell.text) for cell in cells}
    columns_of_repeats = defaultdict(set)
    for item in catalogue.items:
        for column, text in zip(catalogue.file.table.columns, map(text_of, item.row.cells), strict=False):
            if (item.file, text) in written and not marks.has(
                FilledCell(text, item.photo, item.file, column)
            ):
                columns_of_repeats[item.file, text].add(column)

    learnt = _captions_learnt_by(model)
    new_cells = []
    repeats = []
    for cell in cells:
        columns = columns_of_repeats[cell.file, cell.text]
        if columns and cell.column not in columns:
            repeats.append(cell)
        elif not columns and (cell.file, cell.text) not in learnt:
            new_cells.append(cell)
    marks.add(new_cells, repeats)


def _captions_learnt_by(model: str) -> set[tuple[Location | None, str]]:
    run = model_folder(location(model)).parent
    if not (model and (run / ANNOTATIONS).is_file()):
        return set()
    return {(photo.path, text) for photo in read_annotations_of(run, ()).photos for text in photo.captions}
