"""The options that commands share, and how a command ends."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from enum import IntEnum
from typing import Annotated, Any

import typer

from ascend_store.compat import StrEnum
from ascend_store.core.errors import SettingsError
from ascend_store.settings import parse_duration

Json = dict[str, Any]
Command = Callable[..., None]


class Exit(IntEnum):
    """docs/reference/commands.md promises these to scripts."""

    FAILED = 1
    USAGE = 2
    UNREACHED = 3
    NOT_FOUND = 4
    DENIED = 5


def option(metavar: str, text: str, *names: str, variable: str | None = None) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, envvar=variable)


Folder = Annotated[str | None, option("DIR", "The node's folder, as in ASCEND_STORE_DIR.", "--dir")]
Config = Annotated[str | None, option("FILE", "A TOML file of settings.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print it for a program.")]
AnyNode = Annotated[str, option("NAME", "One node of the fleet. By default all.")]
OneNode = Annotated[str, option("NAME", "A node of the fleet. By default the one that is asked.")]
Limit = Annotated[int, typer.Option(min=0, metavar="N", help="The most to list. 0 is all.")]


@dataclass(frozen=True)
class TargetOptions:
    """Which node is asked, and in which form its answer is printed."""

    as_json: AsJson = False
    folder: Folder = None
    config: Config = None
    address: Annotated[
        str | None,
        option("HOST:PORT", "Ask the node there instead.", variable="ASCEND_STORE_ADDRESS"),
    ] = None
    ca: Annotated[
        str | None, option("FILE", "What signed its certificate.", variable="ASCEND_STORE_CA")
    ] = None
    cert: Annotated[
        str | None, option("FILE", "A client certificate.", variable="ASCEND_STORE_CERT")
    ] = None
    key: Annotated[str | None, option("FILE", "Its key.", variable="ASCEND_STORE_KEY")] = None
    token_file: Annotated[
        str | None,
        option("FILE", "Or set ASCEND_STORE_TOKEN.", variable="ASCEND_STORE_TOKEN_FILE"),
    ] = None
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Use no TLS, even beyond loopback.")
    ] = False

    def __post_init__(self) -> None:
        if self.folder and self.address:
            raise SettingsError("give --dir, or --address or ASCEND_STORE_ADDRESS, not both")


class TextFormat(StrEnum):
    SYSTEM = "system"
    USER = "user"
    COMPLETION = "completion"


@dataclass(frozen=True)
class PromptOptions:
    """A prompt, in any of its forms."""

    request: Annotated[str | None, option("ID", "A recent request.")] = None
    text: Annotated[
        str | None, option("TEXT", "This and the next three take a value, @FILE, or - for stdin.")
    ] = None
    messages: Annotated[str | None, option("JSON", "Chat messages, or a request's body.")] = None
    tokens: Annotated[str | None, option("IDS", "Token ids.")] = None
    hashes: Annotated[str | None, option("HEX", "The engine's block hashes, in order.")] = None
    text_is: Annotated[
        TextFormat | None,
        typer.Option("--as", help="What the text is. By default what the pool has most of."),
    ] = None
    model: Annotated[str, option("NAME", "The model's served name.")] = ""
    namespace: Annotated[str, option("ID", "A namespace's id, or its start.")] = ""
    tenant: Annotated[str, option("NAME", "Keep to this tenant.")] = ""
    cache_salt: Annotated[str, option("SALT", "The requests' cache_salt.")] = ""
    engine_url: Annotated[
        str,
        option(
            "URL",
            "The vLLM server that tokenizes text and messages. Its key is in VLLM_API_KEY.",
            variable="ASCEND_STORE_ENGINE_URL",
        ),
    ] = "http://127.0.0.1:8000"

    @property
    def forms(self) -> list[str]:
        names = ("request", "text", "messages", "tokens", "hashes")
        return [f"--{name}" for name in names if getattr(self, name) is not None]


def command(app: typer.Typer) -> Callable[[Command], Command]:
    """As `app.command()`, but a parameter that is a dataclass stands for an option per field."""

    def add(function: Command) -> Command:
        own = inspect.signature(function).parameters
        groups: Json = {n: p.annotation for n, p in own.items() if is_dataclass(p.annotation)}
        members = {name: inspect.signature(group).parameters for name, group in groups.items()}
        flat = [p for name, p in own.items() if name not in groups]
        flat += [p for name in reversed(groups) for p in members[name].values()]

        def run(**given: Any) -> None:
            made = {
                name: group(**{field: given.pop(field) for field in members[name]})
                for name, group in groups.items()
            }
            function(**made, **given)

        functools.update_wrapper(run, function)
        run.__annotations__ = {p.name: p.annotation for p in flat}
        run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [p.replace(kind=p.KEYWORD_ONLY) for p in flat]
        )
        return app.command()(run)

    return add


def parsed(parse: Callable[[object], Any], name: str, value: str) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise SettingsError(f"{name} is {value!r}: {error}") from None


def duration(name: str, value: str) -> Json:
    """As the fields of a protobuf Duration."""
    seconds, nanos = divmod(round(parsed(parse_duration, name, value) * 1e9), 10**9)
    return {"seconds": seconds, "nanos": nanos}
