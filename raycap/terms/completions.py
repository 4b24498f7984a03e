"""PS3: constrained search completes each photo's labels into a caption, and the captioner learns from it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from raycap.data.shards import Shard, column
from raycap.decoding.ids import encode_captions
from raycap.decoding.settings import SearchSettings
from raycap.engine.context import Context, Networks
from raycap.engine.stage import BatchMaker, Corpus, Source, Term
from raycap.engine.stage_run import StageRun
from raycap.locations import Location
from raycap.models.captioner import Captioner
from raycap.models.trained import new_captioner
from raycap.objectives.batch import Batch
from raycap.objectives.captioning import cross_entropy
from raycap.objectives.partial import contrast_loss, name_contrast_loss
from raycap.runs.events import Progress
from raycap.text.codec import Codec
from raycap.text.labels import Mentions
from raycap.training.completion import COLUMNS, Completed, Completer, OnlineCompletions
from raycap.training.loop import Loss
from raycap.training.offline import OfflineCompletions, completion_file


@dataclass(frozen=True)
class Completions(Term):
    """A photo whose constraints cannot be satisfied is left out of the update, and counted."""

    look_alikes: Source | None = None
    """Captioned photos, on which the contrast punishes the new words."""
    decided_by = ("ps3", "rule", "completion")

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source, self.look_alikes) if self.look_alikes else (self.source,)

    def inputs(self, corpus: Corpus) -> list[object]:
        assert corpus.labels
        labels = corpus.labels
        return [labels.forms, sorted(labels.new), corpus.unmentioned, *sorted(labels.own_words)]

    def bind(self, context: Context, networks: Networks) -> Callable[..., Loss]:
        model, settings = networks.captioner, context.settings
        punish = _contrast(context, model) if self.look_alikes and settings.ps3.contrast else None
        weights = None if settings.ps3.name_weight == 1 else _name_weights(context)

        def loss(completed: Completed, captioned: Batch | None = None) -> Loss:
            kept = [row for row, words in enumerate(completed.captions) if words is not None]
            captions = [words for words in completed.captions if words is not None]
            features = context.collate.regions(completed.rows, "features")[kept]
            ids = encode_captions(captions, context.codec, settings.search.max_words).to(features.device)
            value = contrast = features.new_zeros(()).requires_grad_()
            if kept:
                value = cross_entropy(model, features, ids[:, None], settings.label_smoothing, weights)
            if kept and captioned and punish:
                contrast = punish(captioned, features, ids)
            covered = len(kept) / len(completed.captions)
            counts = {
                "unsatisfied_share": 1 - covered,
                "completion_words": sum(map(len, captions)) / max(len(captions), 1),
                "staleness": completed.staleness,
                "completion_wait_seconds": completed.waited,
                "redone_share": completed.redone,
            }
            logged = {name: value.new_tensor(count) for name, count in counts.items()}
            logged |= {"completion_cross_entropy": value, "contrast": contrast}
            return Loss(value + settings.ps3.contrast * contrast, logged, covered)

        return loss


def labelled_source(shards: Sequence[Shard], batch_size: int) -> Source:
    """Its batches are `Completed`."""
    return Source("labelled", tuple(shards), batch_size, COLUMNS, _completing)


def _contrast(context: Context, model: Captioner) -> Callable[[Batch, Tensor, Tensor], Tensor]:
    """From the captioned photos, the labelled ones' features and their completions."""
    if context.corpus.words:
        new_words = unmentioned_words(context)
        return lambda others, features, ids: contrast_loss(model, others.features, features, ids, new_words)
    labels = context.corpus.labels
    assert labels
    forms = {label: labels.forms[label] for label in context.corpus.unmentioned}
    mentions = Mentions(forms)
    names = _spellings(context.codec, (form for own in forms.values() for form in own))

    def on_pieces(others: Batch, features: Tensor, ids: Tensor) -> Tensor:
        lack_them = [not any(map(mentions.places, references)) for references in others.references]
        return name_contrast_loss(model, others.features[lack_them], ids, names)

    return on_pieces


def _spellings(codec: Codec, forms: Iterable[str]) -> set[tuple[int, ...]]:
    """At a caption's start and inside it, which a tokenizer may tell apart."""

    def ids(text: str) -> tuple[int, ...]:
        return tuple(codec.encode(codec.split(text), len(text.encode()) + 1)[:-1])

    texts = {text for form in forms for text in (form, form.title(), form.capitalize())}
    return {own for text in texts for own in (ids(text), ids(f"a {text}")[len(ids("a")) :])}


def unmentioned_words(context: Context) -> torch.Tensor:
    """(vocab,): True for new labels that no caption uses. Other words of a phrase have other uses."""
    corpus = context.corpus
    assert corpus.words and corpus.labels
    words = {form for label in corpus.unmentioned for form in corpus.labels.forms[label]}
    words |= corpus.labels.own_words
    return torch.tensor([word in words for word in corpus.words.vocabulary.words], device=context.device)


def _name_weights(context: Context) -> torch.Tensor:
    """(vocab,). A name is one word in a dozen, and the model would sooner learn the others by heart."""
    labels, codec = context.corpus.labels, context.codec
    weights = torch.full((len(codec),), 1 / context.settings.ps3.name_weight, device=context.device)
    assert labels
    for name in _spellings(codec, (form for label in labels.new for form in labels.forms[label])):
        weights[list(name)] = 1.0
    return weights


def completer_of(context: Context, search: SearchSettings) -> Completer:
    settings = context.settings
    assert context.corpus.labels
    return Completer(
        context.corpus.labels, context.codec, search, context.channels, settings.precision, settings.seed
    )


@dataclass
class _Batches:
    completions: OnlineCompletions | OfflineCompletions
    completer: Completer

    def __next__(self) -> Completed:
        return next(self.completions)

    def state_dict(self) -> dict[str, Any]:
        return self.completions.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.completions.load_state_dict(state)

    def examples(self, batch: Completed) -> list[dict[str, str]]:
        demands = self.completer.demands(batch.rows, batch.draw)
        return [
            {
                "image": name,
                "mention": str(demand),
                "completion": " ".join(words or ["(cannot be satisfied)"]),
            }
            for name, demand, words in zip(batch.rows["id"].to_pylist(), demands, batch.captions, strict=True)
        ]


@contextmanager
def _completing(run: StageRun, tables: Iterator[pa.Table]) -> Iterator[BatchMaker]:
    from raycap.cluster.pool import Pool, complete_all

    context, model, worker, own = (
        run.context,
        run.networks.captioner,
        run.worker,
        run.context.settings.completion,
    )
    search = SearchSettings(
        beam_size=own.beam_size,
        max_words=context.settings.search.max_words,
        min_words=own.min_words,
        block_repeats=own.block_repeats,
    )
    complete = replace(completer_of(context, search), noise=own.noise, names_once=own.names_once)
    build = partial(new_captioner, context.config, len(context.codec), context.channels)
    shards = context.corpus.labelled

    def complete_round(number: int) -> list[Location]:
        folder = run.run.path / "completions" / ("" if run.stage.name == "ps3" else run.stage.name)
        folder, total, done = folder / f"round-{number + 1}", len(set(column(shards, "id"))), 0

        def count(photos: int) -> None:
            nonlocal done
            done += photos
            worker.emit(Progress("complete", min(done, total - 1), total))

        count(0)
        complete_all(model, build, complete, worker.actors, shards, number, folder, count)
        worker.emit(Progress("complete", total, total))
        return [completion_file(shard, folder) for shard in shards]

    if own.mode == "offline":
        steps_per_round = -(-run.stage.schedule.steps // own.rounds)
        yield _Batches(OfflineCompletions(tables, complete_round, steps_per_round, run.start), complete)
    elif not worker.actors.count:
        yield _Batches(OnlineCompletions(model, complete, tables, step=run.start), complete)
    else:
        with worker.beside_actors():
            pool = Pool(build, complete, worker.actors)
            yield _Batches(
                OnlineCompletions(model, complete, tables, pool, own.staleness, run.start), complete
            )
            pool.close()  # after a failure they end with their owner, and no worker waits for another
