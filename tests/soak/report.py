"""Each function here prints one part of the run's report, and yields the problems in it."""

from tests.soak.oracle import TOLERANCE

_MUST_HAPPEN = [
    ["requests"],
    ["aborts"],
    ["requests lost with an engine"],
    ["preemptions"],
    *([f"tokens_hit.{tier}"] for tier in ("memory", "disk", "backend")),
    *([f"tokens_missed.{why}"] for why in ("not_stored", "node_down", "node_late", "corrupt")),
    ["tokens_missed.backend_down", "tokens_missed.backend_late"],
]
"""For each model, one of each line."""


def counts(loads):
    print(f"\n{'':<34}", *(f"{model:>10}" for model in loads))
    for name in sorted({name for load in loads.values() for name in load.counts}):
        print(f"{name:<34}", *(f"{load.counts[name]:>10.0f}" for load in loads.values()))
    errors = (f"{load.worst_error:>10.1e}" for load in loads.values())
    print(f"{f'worst error, of {TOLERANCE:.0e} allowed':<34}", *errors)
    for model, load in loads.items():
        for names in _MUST_HAPPEN:
            if not any(load.counts[name] for name in names):
                yield f"never happened to {model}: {' or '.join(names)}"


def faults(counts):
    print()
    for name, count in counts.items():
        print(f"{name:<34} {count:>10}")
        if not count:
            yield f"never happened: {name}"


def trends(by_role, shortest_s):
    print(f"\n{'':<34}   lived   {'in its second quarter':<42}in its last")
    for role, trend in by_role.items():
        print(f"{role:<34} {trend.lived_s:5.0f} s {trend.second_quarter}   {trend.last_quarter}")
        if trend.lived_s < shortest_s:
            yield f"none lived long enough to show a trend: {role}"
        elif not trend.is_flat:
            yield f"grows: {role}"


def tracebacks(folder):
    for log in sorted(folder.glob("*.log")):
        text = log.read_text(errors="replace")
        if text.count("Traceback") > text.count("Chat template warmup failed"):  # no tokenizer
            yield f"has a traceback: {log}"
