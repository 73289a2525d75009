"""Test the check of an engine's internals, on classes that stand in for an engine's."""

import abc
import functools
from dataclasses import dataclass

import pytest

from ascend_store.engines.installed import missing, unfit_overrides


class Scheduler:
    def __init__(self):
        self.running = []

    def reset(self, running, connector=False, *, force=False):
        pass


class PluginScheduler(Scheduler):
    """A subclass like the one with which a device plugin replaces the engine's scheduler."""

    def __init__(self):
        super().__init__()
        self.balance = 0

    def reset(self, *args, **kwargs):
        super().reset(*args, **kwargs)

    @functools.wraps(functools.partial(print))
    def wraps_something_with_no_code(self):
        pass


@dataclass
class Step:
    tokens: int


def lacks(owner, names):
    return [name.rpartition(f"{owner}.")[2] for name in missing([(f"{__name__}:{owner}", names)])]


def test_what_a_base_class_sets_is_found_through_a_subclass_with_an_init_of_its_own():
    assert lacks("PluginScheduler", "running balance waiting") == ["waiting"]
    assert lacks("Step", "tokens requests") == ["requests"]
    assert lacks("Gone", "tokens") == ["tokens"]


@pytest.mark.parametrize("owner", ["Scheduler", "PluginScheduler"])
def test_a_signature_is_compatible_only_if_it_accepts_our_call(owner):
    fitting = "reset(running) reset(running, connector, force=) reset(...) reset(running=)"
    assert lacks(owner, fitting) == []
    unfit = ["reset()", "reset(connector)", "reset(running, force)", "reset(running, mode=)"]
    assert lacks(owner, " ".join(unfit)) == unfit
    assert lacks(owner, "running()") == ["running()"]


def test_a_hook_that_is_new_or_has_a_new_argument_is_named():
    class Base(abc.ABC):
        @abc.abstractmethod
        def begin(self): ...

        def match(self, request, num_tokens):
            return 0

        def finish(self, request, *, reason):
            return 0

        def save(self, layer):
            return 0

    class Ours(Base):
        def match(self, request): ...
        def finish(self, request): ...
        def save(self, *args, **kwargs): ...

    expected = ["Base.begin", "Base.finish(request, reason)", "Base.match(request, num_tokens)"]
    assert unfit_overrides(Ours, Base) == expected
