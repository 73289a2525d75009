"""What both sides of a prefill/decode transfer share: its parameters, and the names of holds."""

from typing import NamedTuple

from ascend_store.core.keys import HashChain
from ascend_store.core.namespace import digest
from ascend_store.core.reasons import Reason
from ascend_store.protocol.clients import HOLDER_MARK


class TransferParams(NamedTuple):
    """The prefill engine's message to the decode engine, which must treat it as untrusted."""

    sender: str = ""
    """A random id, which is new at each start of a prefill engine."""
    namespace: str = ""
    num_tokens: int = 0
    """The length of the hit that the prefill engine has stored."""
    name: str = ""
    """A digest of the last page's key, from which the reader can tell whether its keys match."""
    refusal: Reason | None = None
    """The reason why the pages will not arrive, or None if they should."""
    prompt_index: int = 0
    """The index, in the batch, of the prompt that `num_tokens` and `name` describe."""
    scope: str = ""
    """A digest of every input to the batch's keys except the tokens."""
    max_tokens: int = 0
    """No prompt of the batch is stored beyond this many tokens. 0 means no limit."""
    batch: str = ""
    """The batch's id, by which a reader releases its own hold and not another call's."""


class BatchPosition(NamedTuple):
    """Identifies a request within its API call, which may have several prompts and samples."""

    call_id: str
    prompt_index: int = 0
    sample_index: int = 0


def scope_digest(chain: HashChain) -> str:
    """Return the value of `TransferParams.scope` for this chain."""
    return digest(chain.scope.prefix.hex())


def pages_name(chain: HashChain, end: int) -> str:
    """Return the name of the pages that make a hit of `end` tokens, or "" if there are none.

    Both sides can compute the name, so a reader without `TransferParams` can still release them.
    """
    step = chain.spec.alignment
    key = chain.keys(chain.scope.prefix, end - step, end, step) if step <= end <= chain.end else b""
    return digest(key.hex()) if key else ""


def hold_name(name: str, batch_id: str) -> str:
    """Return the name of a hold. Without a batch id, it names the oldest hold on these pages."""
    return f"prompt/{name}{HOLDER_MARK}{batch_id}" if batch_id else f"prompt/{name}"
