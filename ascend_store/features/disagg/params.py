"""What both sides of a prefill/decode transfer share: its parameters, and the names of holds."""

from typing import NamedTuple

from ascend_store.core.keys import HashChain
from ascend_store.core.namespace import digest
from ascend_store.core.reasons import Reason
from ascend_store.protocol.clients import HOLDER_MARK


class TransferParams(NamedTuple):
    """The prefill engine's message to the decode engine, which must treat it as untrusted."""

    sender: str = ""
    """Identifies the prefill engine. It is a random id, which is new at each start of that
    engine.
    """
    namespace: str = ""
    num_tokens: int = 0
    """How many of the prompt's tokens the prefill engine has stored for the decode engine to
    load.
    """
    name: str = ""
    """A digest of the key of the last page that the prefill engine has stored. The decode engine
    computes the same digest, to check that both engines give the prompt the same keys.
    """
    refusal: Reason | None = None
    """The reason why the pages will not arrive, or None if they should."""
    prompt_index: int = 0
    """An API call may have several prompts, but its response has only one `TransferParams`. This is
    the index of the prompt that `num_tokens` and `name` describe.
    """
    scope: str = ""
    """A digest of everything besides the tokens that goes into the keys of this API call's pages,
    such as the namespace and the epoch. `name` covers only one of the call's prompts, so for the
    others the decode engine compares this digest to check that both engines compute the same keys.
    """
    max_tokens: int = 0
    """The prefill engine stores at most this many tokens of each prompt in the API call. 0 means no
    limit.
    """
    batch: str = ""
    """A random id that the prefill engine gave this API call. It is part of the name of each hold
    on the call's pages, so that the decode engine does not release another call's hold on the same
    pages.
    """


class BatchPosition(NamedTuple):
    """Identifies a request within its API call, which may have several prompts and samples."""

    call_id: str
    prompt_index: int = 0
    sample_index: int = 0


def scope_digest(chain: HashChain) -> str:
    """Return a digest of everything besides the tokens that goes into this chain's keys, such as
    the namespace and the epoch. The prefill engine sends it as `TransferParams.scope`.
    """
    return digest(chain.scope.prefix.hex())


def pages_name(chain: HashChain, end: int) -> str:
    """Return a name for the pages that hold the first `end` tokens of a chain, or "" if there are
    none. The name is a digest of the last page's key, and the hold on the pages is named after it.

    The prefill and decode engines can both compute the name, so a decode engine can release the
    hold even if it has received no `TransferParams`.
    """
    step = chain.spec.alignment
    key = chain.keys(chain.scope.prefix, end - step, end, step) if step <= end <= chain.end else b""
    return digest(key.hex()) if key else ""


def hold_name(name: str, batch_id: str) -> str:
    """Return the name under which the node holds the pages called `name` for the API call
    `batch_id`. If `batch_id` is empty, the node takes the result to mean its oldest hold on those
    pages.
    """
    return f"prompt/{name}{HOLDER_MARK}{batch_id}" if batch_id else f"prompt/{name}"
