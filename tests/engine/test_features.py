"""Where a pass over photos runs."""

from unittest.mock import Mock

import pytest
import torch

from raycap.cluster.slots import ClusterSettings, Node, plan_slots
from raycap.engine.features import FeatureCache
from raycap.errors import InputError


@pytest.fixture
def on_actors(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr("raycap.cluster.streams.on_actors", on_actors := Mock(return_value=[1]))
    return on_actors


def cache_on(node, **settings):
    return FeatureCache(plan_slots([node], ClusterSettings(**settings)), Mock(), max_skipped=0)


def test_the_driver_does_little_work_itself_with_the_trainers_threads_and_then_has_its_own_again(on_actors):
    before, seen = torch.get_num_threads(), []
    cache = cache_on(Node(16, 0), threads=before + 1)
    cache.run_on_an_actor("names", lambda device: seen.append((device.type, torch.get_num_threads())))
    assert seen == [("cpu", before + 1)] and torch.get_num_threads() == before and not on_actors.called


@pytest.mark.parametrize(
    ("node", "settings", "address"),
    [(Node(2, 1), {}, ""), (Node(2, 0), {"workers": 2}, ""), (Node(2, 0), {}, "127.0.0.1:6379")],
    ids=["a GPU", "two workers", "a cluster"],
)
def test_actors_do_it_where_the_driver_may_lack_their_hardware(
    on_actors, monkeypatch, node, settings, address
):
    monkeypatch.setenv("RAY_ADDRESS", address)
    work = Mock()
    cache_on(node, **settings).run_on_an_actor("names", work)
    assert on_actors.called and not work.called


def test_the_driver_says_in_one_line_that_it_ran_out_of_memory(on_actors):
    with pytest.raises(InputError, match="ran out of memory"):
        cache_on(Node(1, 0)).run_on_an_actor("names", lambda device: torch.empty(1 << 46))
