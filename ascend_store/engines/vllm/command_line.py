"""What a vLLM server's command line says, and its `VllmConfig` no longer does.

The API server answers to every `--served-model-name`, but the config keeps only the first. With
none, it answers to the model as the user typed it, while under `HF_HUB_OFFLINE` the config has the
model's folder in the hub cache.

`multiprocessing` gives each child its parent's `sys.argv`, so the engine core can read the server's
command line. This module imports no vLLM, whose own parser takes seconds to build.
"""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import yaml  # type: ignore[import-untyped]

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_HUB_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/[^/]+$")


class CommandLine(NamedTuple):
    """The options of a vLLM server that matter to the pool."""

    model: str = ""
    served_model_names: tuple[str, ...] = ()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parse(argv: Sequence[str], cwd: Path) -> CommandLine:
    """Read the options as vLLM does, including those of a `--config` file relative to `cwd`.

    A command line that vLLM would refuse gives no options.
    """
    parser = _Parser(add_help=False)
    parser.add_argument("--model", default="")
    parser.add_argument("--served-model-name", nargs="+", default=())
    words = list(argv)
    if "--config" in words[:-1]:
        # The file's options go first, so that those on the command line win.
        words = [*_config_words(cwd / words[words.index("--config") + 1]), *words]
    try:
        options, _ = parser.parse_known_args([_with_dashes(word) for word in words])
    except ValueError:
        return CommandLine()
    after_serve = argv[argv.index("serve") + 1] if "serve" in argv[:-1] else "-"
    return CommandLine(
        model=options.model if after_serve.startswith("-") else after_serve,
        served_model_names=tuple(options.served_model_name),
    )


def served_names(config: "VllmConfig") -> list[str]:
    """Return the names that the engine's API server answers to, with its main name first.

    The config's name is always among them, since it labels vLLM's metrics.
    """
    name = str(config.model_config.served_model_name)
    given = parse(sys.argv, Path())
    # A program that embeds vLLM has a command line of its own, which may be about another model.
    if given.served_model_names[:1] == (name,):
        return list(dict.fromkeys(given.served_model_names))
    if snapshot := _HUB_SNAPSHOT.search(name):
        hub_name = snapshot[1].replace("--", "/")
        return [name] if given.model == name else [hub_name, name]
    # ModelScope's cache has a model under its name, with three underscores for each dot.
    if "/" in given.model and name.replace("___", ".").endswith(f"/{given.model}"):
        return [given.model, name]
    return [name]


def _with_dashes(word: str) -> str:
    """vLLM takes underscores for dashes in an option's name."""
    if not word.startswith("--"):
        return word
    option, equals, value = word.partition("=")
    return option.replace("_", "-") + equals + value


def _config_words(path: Path) -> Iterator[str]:
    """Turn a YAML file into options. A file that has since gone or been spoilt gives none."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError):
        return
    if isinstance(config, dict):
        for option, value in config.items():
            if values := value if isinstance(value, list) else [value]:
                yield f"--{option}"
                yield from map(str, values)
