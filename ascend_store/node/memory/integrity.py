"""The error that `check_integrity` raises, and the assertions that raise it."""


class IntegrityError(Exception):
    """Two parts of the node's state contradict each other. This is always a bug in the node."""


def require(condition: object, problem: str) -> None:
    """Raise `IntegrityError` with the message `problem` unless the condition is true."""
    if not condition:
        raise IntegrityError(problem)


def require_equal(what: str, recorded: object, recounted: object) -> None:
    """Raise `IntegrityError` if a recorded value differs from the one computed from scratch."""
    if recorded != recounted:
        raise IntegrityError(f"{what}: the record is {recorded}, but a recount gives {recounted}")
