"""Trials on Ray Tune, with ASHA."""

import os
import queue
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import ray
from ray import tune

from raycap.cluster.ray_private import replay_trial
from raycap.errors import RaycapError
from raycap.runs.events import REVIEWS_PER_STAGE

Report = Callable[[int, float], None]
"""Takes the quarters that are done, and the score so far. Raises KeyboardInterrupt to stop the trial."""
Run = Callable[[str, dict[str, Any], Report], float]
_SECONDS_TO_WIND_DOWN = 300


class Book(Protocol):
    """Keeps the trials. Tune's own saved state is pickled, so a sweep never resumes from that."""

    def begin(self) -> tuple[str, dict[str, Any]] | None:
        """The next trial's name and settings."""

    def scored(self, name: str, quarter: int, score: float) -> None: ...

    def end(self, name: str, final: float | None, problem: str) -> None:
        """With neither a final score nor a problem, it was stopped early."""


def tune_trials(
    run: Run, book: Book, count: int, parallel: int, past: Sequence[Mapping[int, float]] | None
) -> None:
    """Run `count` trials. `past` has earlier ones' early scores, or is None where none may be stopped.

    Once a trial's process has died no other begins, since its slots are free only on a new connection.
    """
    # A trial's driver stays on this node, where MLflow's store and the locks are. Its trainers go anywhere.
    here = tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": 0.001}])
    os.environ.setdefault("TUNE_DISABLE_SIGINT_HANDLER", "1")  # it would return as if all were done
    os.environ.setdefault("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")
    with tempfile.TemporaryDirectory() as storage:
        tune.Tuner(
            tune.with_resources(tune.with_parameters(_Trial, run=run), here),
            tune_config=tune.TuneConfig(
                search_alg=_FromBook(book),
                scheduler=None if past is None else _asha(past),
                num_samples=count,
                max_concurrent_trials=parallel,
            ),
            run_config=tune.RunConfig(
                storage_path=storage,
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()


class _Trial(tune.Trainable):
    """A class, since Tune kills a function without waiting, and its trainer's slots would stay taken."""

    def setup(self, config: dict[str, Any], run: Run) -> None:
        self.reports, self.go_on = queue.Queue[dict[str, Any]](), queue.Queue[bool]()
        self.thread = threading.Thread(target=self._work, args=(run, config), daemon=True)
        self.thread.start()

    def step(self) -> dict[str, Any]:
        if self.iteration:
            self.go_on.put(True)
        return self.reports.get()

    def cleanup(self) -> None:
        self.go_on.put(False)
        self.thread.join(_SECONDS_TO_WIND_DOWN)

    def _report(self, quarter: int, score: float) -> None:
        self.reports.put({"quarter": quarter, "score": score})
        if not self.go_on.get():
            raise KeyboardInterrupt

    def _work(self, run: Run, config: dict[str, Any]) -> None:
        last = {"quarter": REVIEWS_PER_STAGE, "score": 0.0, "problem": "it was interrupted", "done": True}
        try:
            last |= {"score": run(config["name"], config["settings"], self._report), "problem": ""}
        except KeyboardInterrupt:
            pass
        except RaycapError as error:
            last["problem"] = str(error)
        except Exception as error:
            last["problem"] = repr(error)
            raise
        finally:
            self.reports.put(last)


def _asha(past: Sequence[Mapping[int, float]]) -> Any:
    scheduler = tune.schedulers.ASHAScheduler(
        "quarter", "score", "max", max_t=REVIEWS_PER_STAGE, grace_period=1, reduction_factor=2
    )
    for number, scores in enumerate(past):
        results = [{"quarter": quarter, "score": score} for quarter, score in sorted(scores.items())]
        replay_trial(scheduler, f"past-{number}", results)
    return scheduler


class _FromBook(tune.search.Searcher):
    def __init__(self, book: Book) -> None:
        super().__init__("score", "max")
        self.book, self.names, self.lost = book, dict[str, str](), False

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        pass

    def suggest(self, trial_id: str) -> Any:
        if self.lost or (begun := self.book.begin()) is None:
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
            self.lost = True
            self.book.end(self.names[trial_id], None, "its process died")
            return
        self.on_trial_result(trial_id, result)
        final = result["score"] if result.get("problem") == "" else None
        self.book.end(self.names[trial_id], final, result.get("problem", ""))
