"""Imports point one way, toward `core`, and each heavy library stays in its place."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

USES = {
    "compat": "",
    "v1": "",
    "hostcopy": "",
    "mounts": "",
    "private_files": "",
    "core": "compat v1",
    "logs": "core",
    "settings": "core",
    "disk": "core private_files",
    "host": "settings",
    "scheduler": "settings",
    "worker": "core hostcopy",
    "backend": "disk settings",
    "backends": "backend hostcopy",
    "pool": "backend host logs mounts",
    "node": "pool",
    "admin": "node",
    "planning": "node",
    "client": "admin",
    "api": "pool scheduler worker",
    "engines": "api",
    "cli": "client planning scheduler worker",
    "__init__": "api client",
}
"""A part may also import all that these may."""

EXCEPTIONS = {
    # A node refuses bad settings of its admin process before it starts that.
    ("node.service", "admin"),
    # The fleet's Redis is named and reached as the Redis backend is.
    ("node.service", "backends"),
    ("admin.fleet", "backends"),
    ("admin.registry", "backends"),
    # `doctor` reads a vLLM server's command line as the engine does.
    ("cli.vllm_servers", "engines"),
}

HOMES = {
    "torch": "worker api engines cli.device_check",
    "torch_npu": "worker cli.device_check",
    "triton": "worker",
    "vllm": "engines.vllm engines.demo",
    "vllm_ascend": "engines.vllm",
    "sglang": "engines.sglang",
    "transformers": "engines",
    "grpc": "admin client",
    "typer": "cli",
    "rich": "cli",
    "redis": "backends admin",
    "mooncake": "backends",
    "memcache_hybrid": "backends",
    "yr": "backends",
}
IO = {"asyncio", "mmap", "os", "pathlib", "select", "socket", "subprocess", "threading"}


def reach(part):
    return {part}.union(*map(reach, USES[part].split()))


def ours(name):
    """A module's name within the project, or None for a library's."""
    top, _, rest = name.partition(".")
    if top.startswith("ascend_store_"):
        return f"backends.{name}"
    return (rest or "__init__") if top == "ascend_store" else None


def faults(module, source):
    """Imports within functions count too."""
    part = module.partition(".")[0]
    for node in ast.walk(ast.parse(source)):
        names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = [f"{node.module}.{each.name}" for each in node.names]
        for name in names:
            if target := ours(name):
                target = target.partition(".")[0]
                is_allowed = target in reach(part) or (module, target) in EXCEPTIONS
            elif (library := name.partition(".")[0]) in HOMES:
                homes = tuple(f"{home}." for home in HOMES[library].split())
                is_allowed = f"{module}.".startswith(homes)
            else:
                is_allowed = not (part == "core" and library in IO)
            if not is_allowed:
                yield f"{module} imports {name}"


def test_every_import_points_toward_the_core():
    TopologicalSorter({part: uses.split() for part, uses in USES.items()}).prepare()  # no cycle
    sources = {
        ours(".".join(path.relative_to(root).with_suffix("").parts)): path.read_text()
        for root in (ROOT, ROOT / "backends")
        for path in root.glob("ascend_store*/**/*.py")
    }
    assert {module.partition(".")[0] for module in sources} == USES.keys()
    assert not [fault for module, source in sources.items() for fault in faults(module, source)]


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("core.keys", "from ascend_store.pool import wire"),
        ("core.keys", "import socket"),
        ("node.tier", "def late():\n    import torch"),
        ("node.tier", "from ascend_store import worker"),
        ("pool.wire", "import ascend_store_redis.url"),
        ("engines.sglang.storage", "from vllm import LLM"),
        ("engines.vllm.connector", "from ascend_store.node.tier import MemoryTier"),
    ],
)
def test_a_wrong_import_is_found(module, source):
    assert len(list(faults(module, source))) == 1
