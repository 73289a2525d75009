"""The fleet's list of nodes and its rules, in Redis. The nodes restore whatever Redis loses."""

import hashlib
import logging
import secrets
import time
from contextlib import suppress
from typing import Any

import redis.asyncio as redis
from google.protobuf.message import DecodeError
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from ascend_store.rules.store import RuleStore
from ascend_store.v1 import admin_pb2 as pb
from ascend_store_redis.url import Url

logger = logging.getLogger(__name__)

TIMEOUT_S = 3.0
_FORGET_NODE_S = 900.0
_SETTLE_S = 3.0
_PREFIX = "as1-fleet"
_NODES, _RULES = f"{_PREFIX}-nodes", f"{_PREFIX}-rules"
_STAMP, _BORN = b"stamp", b"born"


def connect(url: Url) -> Any:
    host, port = url.addresses[0]
    place: dict[str, Any] = {"host": host, "port": port} if port else {"unix_socket_path": host}
    if url.tls_files is not None:
        place |= {"ssl": True, "ssl_check_hostname": True, **url.tls_files}
    login: dict[str, Any] = {"username": url.username, "password": url.password}
    timeouts: dict[str, Any] = {"socket_timeout": TIMEOUT_S, "socket_connect_timeout": TIMEOUT_S}
    return redis.Redis(db=url.db, retry=Retry(NoBackoff(), 0), **place, **login, **timeouts)


class FleetRegistry:
    """One node's view of the fleet. It uses Redis's clock, so the hosts' clocks need not agree."""

    def __init__(self, client: Any, db: int, name: str, rules: RuleStore) -> None:
        self.seen_at: dict[str, float] = {}
        """The time of each node's last heartbeat."""
        self._born_at = 0.0
        """Since when Redis has had the rules."""
        self._client, self._db, self._name, self._rules = client, db, name, rules
        self._offset_s = 0.0
        self._stamp: bytes | None = None
        """The random version that the rules in Redis had when they were last equal to ours."""
        rules.listeners.append(self._on_rule_changed)

    @property
    def is_settled(self) -> bool:
        """Whether all nodes have had time to refill a Redis that restarted empty."""
        return self.now() > self._born_at + _SETTLE_S

    def now(self) -> float:
        return time.monotonic() + self._offset_s

    def channel(self, node: str = "") -> str:
        """Return a node's channel, or that of all nodes. Redis shares channels across databases."""
        return f"{_PREFIX}-{self._db}-{node}"

    async def heartbeat(self) -> bool:
        """Mark this node as alive, and exchange changed rules. Return True if it was not listed."""
        seconds, micros = await self._client.time()
        self._offset_s = seconds + micros / 1e6 - time.monotonic()
        batch = self._client.pipeline(transaction=False)
        batch.zadd(_NODES, {self._name: self.now()}).hsetnx(_RULES, _BORN, self.now())
        is_new, _, (stamp, born_at) = await batch.hmget(_RULES, _STAMP, _BORN).execute()
        self._born_at = float(born_at or self.now())
        if stamp is None or stamp != self._stamp:
            await self.exchange_rules()
        return bool(is_new)

    async def list_nodes(self) -> None:
        batch = self._client.pipeline(transaction=False)
        batch.zremrangebyscore(_NODES, 0, self.now() - _FORGET_NODE_S)
        _, listed = await batch.zrange(_NODES, 0, -1, withscores=True).execute()
        known = {} if self.is_settled else self.seen_at
        self.seen_at = known | {name.decode(errors="replace"): at for name, at in listed}

    async def leave(self) -> None:
        await self._client.zrem(_NODES, self._name)

    async def exchange_rules(self) -> None:
        """Merge Redis's rules into ours, and write ours back.

        Each version of a rule has its own field, so an old version never overwrites a newer one.
        """
        stamp, fields = await self._client.pipeline().hget(_RULES, _STAMP).hkeys(_RULES).execute()
        theirs = set(fields) - {_STAMP, _BORN}
        if unknown := theirs - self._ours().keys():
            for packed in filter(None, await self._client.hmget(_RULES, list(unknown))):
                with suppress(DecodeError, ValueError):
                    adopt(self._rules, [pb.Rule.FromString(packed)])
        self._rules.forget_expired()
        ours, self._stamp = self._ours(), stamp
        batch = self._client.pipeline()
        if superseded := theirs - ours.keys():
            batch.hdel(_RULES, *superseded)
        if (missing := {field: ours[field] for field in ours.keys() - theirs}) or stamp is None:
            self._stamp = None  # another node may have written meanwhile
            batch.hset(_RULES, mapping=missing | {_STAMP: secrets.token_bytes(16)})
        await batch.execute()

    def _ours(self) -> dict[bytes, bytes]:
        packed = (rule.SerializeToString(deterministic=True) for rule in self._rules)
        return {hashlib.sha256(each).digest()[:16]: each for each in packed}

    def _on_rule_changed(self, _: pb.Rule) -> None:
        self._stamp = None


def adopt(rules: RuleStore, theirs: list[pb.Rule]) -> None:
    for rule in rules.merge(theirs):
        if rule.author:
            fields = {"rule": rule.name, "author": rule.author}
            logger.info("the fleet has %r, by %r", *fields.values(), extra={"fields": fields})
