import gc
import weakref

import pytest

from raycap.models.collector import collector_paused


class Cycle:
    def __init__(self):
        self.itself = self


def test_the_collector_comes_back_after_an_error_and_can_free_what_was_made_meanwhile():
    with pytest.raises(KeyError), collector_paused():
        with collector_paused():
            cycle = weakref.ref(Cycle())
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled() and cycle()
    gc.collect()
    assert not cycle()
