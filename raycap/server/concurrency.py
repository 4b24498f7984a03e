"""Requests side by side, with their results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
_QUEUED_FOR_A_THREAD = 4
"""So that one slow answer does not hold the other threads up."""


def side_by_side(tasks: Iterable[Callable[[], T]], threads: int) -> Generator[T, None, None]:
    """When it is closed or fails, it starts no other task, but lets the running ones store their answers."""
    pool = ThreadPoolExecutor(threads)
    waiting = deque[Future[T]]()
    try:
        for task in tasks:
            waiting.append(pool.submit(task))
            while waiting and (waiting[0].done() or len(waiting) >= _QUEUED_FOR_A_THREAD * threads):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
