"""Test the order in which a lookup replies and notifies, and how observers are guarded."""

import pytest

from ascend_store.core.pages import Tier
from ascend_store.node.engine_sessions import EngineSession
from ascend_store.node.plugins import NodeObserver, ObserverList, Plugins
from ascend_store.protocol import wire
from tests.support.fakes.lower_tiers import Node
from tests.support.fakes.memory_tier import chain, lookup, run


class Recorder(NodeObserver):
    def __init__(self):
        self.steps = []

    def send(self, reply):
        if isinstance(reply, wire.LookupResult):
            self.steps.append("reply")

    def on_lookup(self, engine, lookup):
        self.steps.append("touch")

    def on_lookup_answered(self, engine, lookup, found):
        self.steps.append("answered")

    def on_save(self, pages):
        self.steps.append("save")


@pytest.mark.parametrize(
    ("tiers", "is_repeat", "expected"),
    [
        ((), False, ["reply", "touch", "answered"]),
        ((Tier.BACKEND,), False, ["touch", "reply", "answered"]),
        ((), True, ["reply"]),
        ((Tier.BACKEND,), True, ["reply"]),
    ],
)
def test_bookkeeping_precedes_the_reply_only_while_a_lower_tier_is_awaited(
    tiers, is_repeat, expected
):
    node, recorder, request = Node(tiers=tiers), Recorder(), lookup(chain("a", 2))
    node.memory.plugins.add_observer(recorder, node.memory.plugins.guards["estimates"])
    request.wait_s, request.is_repeat = 1.0, is_repeat
    node.tiers.lookup(EngineSession(0, recorder.send), request)
    node.settle()
    assert recorder.steps == expected


def test_the_observer_list_forwards_every_method_of_the_interface():
    hooks = {name for name in dir(NodeObserver) if not name.startswith("_")}
    assert hooks <= set(vars(ObserverList))


@pytest.mark.breaks_features
def test_an_observer_that_raises_is_turned_off_and_the_others_keep_running():
    class Broken(Recorder):
        def on_save(self, pages):
            super().on_save(pages)
            raise ZeroDivisionError

    plugins, broken, sound = Plugins(), Broken(), Recorder()
    plugins.add_observer(broken, plugins.guards["estimates"])
    plugins.add_observer(sound, plugins.guards["events"])
    for _ in range(2):
        plugins.observers.on_save(run(chain("a", 1)))
    assert (broken.steps, sound.steps) == (["save"], ["save", "save"])
    assert plugins.failure_counts() == {"features_failed.estimates": 1}
