"""Trials on Ray Tune, with ASHA."""

import os
import queue
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Protocol

import ray
from ray import tune

from raycap.cluster.loop import REVIEWS_PER_STAGE
from raycap.errors import RaycapError

Report = Callable[[int, float], None]
"""Takes the quarters that are done, and the score so far."""


class Book(Protocol):
    """Keeps the trials. Tune's own saved state is pickled, so a sweep never resumes from that."""

    def begin(self) -> tuple[str, dict[str, Any]] | None:
        """The next trial's name and settings."""

    def scored(self, name: str, quarter: int, score: float) -> None: ...

    def end(self, name: str, final: float | None, problem: str) -> None:
        """With neither a final score nor a problem, it was stopped early."""


def tune_trials(
    run: Callable[[str, dict[str, Any], Report], float],
    book: Book,
    count: int,
    parallel: int,
    past: Sequence[Mapping[int, float]] | None,
) -> None:
    """Run `count` trials. `past` has earlier ones' early scores, or is None where none may be stopped."""

    def trial(config: dict[str, Any]) -> None:
        # The job relays its events in a thread of its own, and Tune takes reports from this one alone.
        reports: queue.Queue[dict[str, Any]] = queue.Queue()

        def work() -> None:
            last: dict[str, Any] = {
                "quarter": REVIEWS_PER_STAGE,
                "score": 0.0,
                "problem": "it was interrupted",
            }
            try:
                final = run(
                    config["name"], config["settings"], lambda q, s: reports.put({"quarter": q, "score": s})
                )
                last |= {"score": final, "problem": ""}
            except RaycapError as error:
                last["problem"] = str(error)
            except Exception as error:
                last["problem"] = repr(error)
                raise
            finally:
                reports.put(last)

        threading.Thread(target=work, daemon=True).start()
        while "problem" not in (report := reports.get()):
            tune.report(report)
        tune.report(report)

    # A trial's driver stays on this node, where MLflow's store and the locks are. Its trainers go anywhere.
    here = tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": 0.001}])
    os.environ.setdefault("TUNE_DISABLE_SIGINT_HANDLER", "1")  # it would return as if all were done
    os.environ.setdefault("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")
    with tempfile.TemporaryDirectory() as storage:
        tune.Tuner(
            tune.with_resources(trial, here),
            tune_config=tune.TuneConfig(
                search_alg=_FromBook(book),
                scheduler=None if past is None else _asha(past),
                num_samples=count,
                max_concurrent_trials=parallel,
            ),
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()


def _asha(past: Sequence[Mapping[int, float]]) -> Any:
    scheduler = tune.schedulers.ASHAScheduler(
        "quarter", "score", "max", max_t=REVIEWS_PER_STAGE, grace_period=1, reduction_factor=2
    )
    for number, scores in enumerate(past):
        earlier = SimpleNamespace(trial_id=f"past-{number}")
        scheduler.on_trial_add(None, earlier)
        for quarter, score in sorted(scores.items()):
            scheduler.on_trial_result(None, earlier, {"quarter": quarter, "score": score})
    return scheduler


class _FromBook(tune.search.Searcher):
    def __init__(self, book: Book) -> None:
        super().__init__("score", "max")
        self.book, self.names = book, dict[str, str]()

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        pass

    def suggest(self, trial_id: str) -> Any:
        if (begun := self.book.begin()) is None:
            return self.FINISHED
        self.names[trial_id] = begun[0]
        return {"name": begun[0], "settings": begun[1]}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if "problem" not in result:
            self.book.scored(self.names[trial_id], result["quarter"], result["score"])

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if error or not result:
            self.book.end(self.names[trial_id], None, "its process died")
            return
        self.on_trial_result(trial_id, result)
        final = result["score"] if result.get("problem") == "" else None
        self.book.end(self.names[trial_id], final, result.get("problem", ""))
