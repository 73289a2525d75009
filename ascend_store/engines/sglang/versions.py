"""Whether the installed SGLang is one that an adapter can work with."""

import re

from ascend_store.engines.installed import Needs, missing, refuse_if_lacking

TESTED = "0.5.23"


def check_installed(needs: Needs, user: str = "the pool") -> list[str]:
    """A warning if the version is untested. Raises if its interface does not fit.

    `needs` names modules under `sglang.srt`.
    """
    from sglang import __version__

    advice = f"It is tested on SGLang {TESTED}"
    refuse_if_lacking(missing(needs, "sglang.srt."), user, f"SGLang {__version__}", advice)
    if re.fullmatch(rf"{re.escape(TESTED)}(\.post\d+)?(\+.*)?", __version__):
        return []
    return [f"SGLang {__version__} is untested, though it has all that {user} needs. {advice}"]
