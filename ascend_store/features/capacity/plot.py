"""Plots the hit ratio against the capacity, for `ascend-store simulate --plot`."""

from collections.abc import Callable, Mapping
from pathlib import Path

from ascend_store.core.errors import SettingsError, StoreError
from ascend_store.core.math import cdiv

_FORMATS = (".svg", ".png", ".pdf")
_STYLES = {"learned": "C0o-", "lru": "C1s-", "optimal": "C2^--"}
_MAX_LABELS = 9


def check(path: Path) -> None:
    """Raise if a plot could not be written to `path`. Call this before a long simulation."""
    if path.suffix.lower() not in _FORMATS:
        raise SettingsError(f"--plot: {path} should end in one of {', '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise SettingsError(f"--plot: {path.parent} is not a folder")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise StoreError("--plot needs matplotlib: pip install 'ascend-store[plot]'") from None


def draw(
    path: Path,
    title: str,
    curves: Mapping[str, Mapping[int, float]],
    ceiling: float,
    axis: str,
    label: Callable[[int], str],
) -> None:
    """Write the plot to `path`.

    `curves` has each policy's hit ratio by size, and `ceiling` is the hit ratio with no size limit.
    `axis` is the title of the x axis, and `label` formats one size for it.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    sizes = sorted({size for curve in curves.values() for size in curve})
    for policy, curve in curves.items():
        percents = [100 * curve[size] for size in sizes]
        axes.plot(sizes, percents, _STYLES.get(policy, "o-"), label=policy, markersize=4)
    axes.axhline(100 * ceiling, color="gray", linestyle=":", label="no limit")
    axes.set(xscale="log", xlabel=axis, ylabel="Hit ratio, %", ylim=(0, None))
    labelled = sizes[:: cdiv(len(sizes), _MAX_LABELS)]
    axes.set_xticks(labelled, [label(size) for size in labelled])
    axes.minorticks_off()
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    try:
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ascend-store"}):
            figure.savefig(
                path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None
            )
    except OSError as error:
        raise StoreError(f"--plot: cannot write {path}: {error.strerror}") from None
