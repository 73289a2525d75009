"""Test the mechanism through which integrations patch their engines."""

import pytest

from ascend_store.engines.installed import missing
from ascend_store.engines.patching import Patch, Patcher, caller, needs_of


class Engine:
    def __init__(self):
        self.is_lazy = True

    def step(self, count):
        return count

    def stop(self):
        return caller(Engine)


OWNER = f"{__name__}:Engine"
TABLE = (
    Patch(OWNER, "step", why="To count.", if_missing="No count.", signature="(count)"),
    Patch(OWNER, "is_lazy", why="To hurry.", if_missing="It is slow.", signature=""),
)


def doubled(method, *args):
    return 2 * method(*args)


def test_a_wrapper_changes_only_its_own_object():
    engine = Engine()
    Patcher(TABLE).wrap(engine, "Engine.step", doubled)
    assert (engine.step(3), Engine().step(3)) == (6, 3)


def test_a_wrapper_of_a_class_changes_every_instance():
    class Other(Engine):
        pass

    Patcher(TABLE).wrap_class(Other, "Engine.step", doubled)
    assert (Other().step(3), Engine().step(3)) == (6, 3)


def test_a_method_cannot_be_wrapped_twice():
    engine, patcher = Engine(), Patcher(TABLE)
    patcher.wrap(engine, "Engine.step", doubled)
    patcher.wrap(Engine(), "Engine.step", doubled)
    with pytest.raises(RuntimeError, match="wrapped already"):
        patcher.wrap(engine, "Engine.step", doubled)
    assert engine.step(3) == 6


def test_a_symbol_that_is_not_in_the_table_cannot_be_patched():
    with pytest.raises(LookupError, match=r"Engine\.stop is not in"):
        Patcher(TABLE).wrap(Engine(), "Engine.stop", doubled)
    with pytest.raises(LookupError, match=r"Engine\.stop is not in"):
        Patcher(TABLE).assign(Engine(), "Engine.stop", None)


def test_a_write_to_an_attribute_that_is_gone_is_an_error():
    engine = Engine()
    Patcher(TABLE).assign(engine, "Engine.is_lazy", False)
    assert not engine.is_lazy
    del engine.is_lazy
    with pytest.raises(AttributeError, match=r"no Engine\.is_lazy"):
        Patcher(TABLE).assign(engine, "Engine.is_lazy", False)


def test_the_table_gives_the_check_of_the_installed_engine(monkeypatch):
    assert missing(needs_of(TABLE)) == []
    monkeypatch.setattr(Engine, "step", lambda self, mode, count: None)
    assert missing(needs_of(TABLE)) == [f"{__name__}.Engine.step(count)"]


def test_the_stack_walk_finds_the_calling_object_or_nothing():
    engine = Engine()
    assert engine.stop() is engine and caller(Engine) is None
