"""Stores the fleet's list of nodes and its rules in Redis. Each node has its own copy, so if Redis
loses its data, the nodes write it back.
"""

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
"""A node that has sent no heartbeat for this long is removed from the fleet's list of nodes."""
_SETTLE_S = 3.0
_PREFIX = "as1-fleet"
_NODES, _RULES = f"{_PREFIX}-nodes", f"{_PREFIX}-rules"
_VERSION, _CREATED_AT = b"stamp", b"born"
"""The fleet's rules are the fields of one Redis hash, which has these two extra fields: a random
value that changes whenever rules are written, and the time at which the hash was created.
"""


def connect(url: Url) -> Any:
    """Return an asyncio Redis client that connects on first use, and retries no command."""
    host, port = url.addresses[0]
    connection: dict[str, Any] = (
        {"host": host, "port": port} if port else {"unix_socket_path": host}
    )
    if url.tls_files is not None:
        connection |= {"ssl": True, "ssl_check_hostname": True, **url.tls_files}
    login: dict[str, Any] = {"username": url.username, "password": url.password}
    timeouts: dict[str, Any] = {"socket_timeout": TIMEOUT_S, "socket_connect_timeout": TIMEOUT_S}
    return redis.Redis(db=url.db, retry=Retry(NoBackoff(), 0), **connection, **login, **timeouts)


class FleetRegistry:
    """Keeps one node's list of the fleet's nodes, and its rules, in sync with the copies in Redis.
    All times are by Redis's clock, so the hosts' clocks need not agree.
    """

    def __init__(self, client: Any, db: int, name: str, rules: RuleStore) -> None:
        self.seen_at: dict[str, float] = {}
        """Maps the name of each node in the fleet to the time of its last heartbeat, by Redis's
        clock.
        """
        self._created_at = 0.0
        """When the Redis hash that stores the fleet's rules was created. A recent time means that
        Redis has restarted without its data, and that the nodes may not have restored all rules
        yet.
        """
        self._client, self._db, self._name, self._rules = client, db, name, rules
        self._offset_s = 0.0
        self._version: bytes | None = None
        """The version stamp that the rules in Redis had when they were last known to equal this
        node's. It is None if they may differ. If Redis has another stamp, the next heartbeat syncs
        the rules.
        """
        rules.listeners.append(self._on_rule_changed)

    @property
    def is_settled(self) -> bool:
        """Whether the fleet's data in Redis is old enough to be taken as complete. This is False
        for `_SETTLE_S` after Redis has started empty, while the nodes write their entries and rules
        back.
        """
        return self.now() > self._created_at + _SETTLE_S

    def now(self) -> float:
        """Return the time by Redis's clock, in Unix seconds, estimated from the last heartbeat."""
        return time.monotonic() + self._offset_s

    def channel(self, node: str = "") -> str:
        """Return the name of the Redis pub/sub channel for messages to `node`, or to all nodes if
        `node` is empty. The name includes the database's number, because Redis shares channels
        across databases.
        """
        return f"{_PREFIX}-{self._db}-{node}"

    async def heartbeat(self) -> bool:
        """Record this node's heartbeat in Redis, and sync the rules with Redis if either side has
        changed them. Return True if this node was not in Redis's list of nodes before.
        """
        seconds, micros = await self._client.time()
        self._offset_s = seconds + micros / 1e6 - time.monotonic()
        batch = self._client.pipeline(transaction=False)
        batch.zadd(_NODES, {self._name: self.now()}).hsetnx(_RULES, _CREATED_AT, self.now())
        is_new, _, (version, created_at) = await batch.hmget(
            _RULES, _VERSION, _CREATED_AT
        ).execute()
        self._created_at = float(created_at or self.now())
        if version is None or version != self._version:
            await self.exchange_rules()
        return bool(is_new)

    async def list_nodes(self) -> None:
        """Read the fleet's nodes and the times of their last heartbeats from Redis into `seen_at`.
        First remove from Redis the nodes that have sent no heartbeat for `_FORGET_NODE_S`.
        """
        batch = self._client.pipeline(transaction=False)
        batch.zremrangebyscore(_NODES, 0, self.now() - _FORGET_NODE_S)
        _, listed = await batch.zrange(_NODES, 0, -1, withscores=True).execute()
        known = {} if self.is_settled else self.seen_at
        self.seen_at = known | {name.decode(errors="replace"): at for name, at in listed}

    async def leave(self) -> None:
        """Remove this node from the list in Redis."""
        await self._client.zrem(_NODES, self._name)

    async def exchange_rules(self) -> None:
        """Sync the rules in both directions: merge those in Redis into this node's, write to Redis
        those that it lacks, and delete from it those that are superseded or have expired.

        Each version of a rule has its own field in the Redis hash, so a node that writes an old
        version never overwrites a newer one.
        """
        version, fields = (
            await self._client.pipeline().hget(_RULES, _VERSION).hkeys(_RULES).execute()
        )
        theirs = set(fields) - {_VERSION, _CREATED_AT}
        if unknown := theirs - self._own_fields().keys():
            for packed in filter(None, await self._client.hmget(_RULES, list(unknown))):
                with suppress(DecodeError, ValueError):
                    adopt(self._rules, [pb.Rule.FromString(packed)])
        self._rules.forget_expired()
        ours, self._version = self._own_fields(), version
        batch = self._client.pipeline()
        if superseded := theirs - ours.keys():
            batch.hdel(_RULES, *superseded)
        if (missing := {field: ours[field] for field in ours.keys() - theirs}) or version is None:
            self._version = None  # Another node may have written meanwhile, so exchange again.
            batch.hset(_RULES, mapping=missing | {_VERSION: secrets.token_bytes(16)})
        await batch.execute()

    def _own_fields(self) -> dict[bytes, bytes]:
        """Return this node's rules in the form in which Redis stores them: a dict from the digest
        of each serialized rule to that serialized rule.
        """
        packed = (rule.SerializeToString(deterministic=True) for rule in self._rules)
        return {hashlib.sha256(each).digest()[:16]: each for each in packed}

    def _on_rule_changed(self, _: pb.Rule) -> None:
        self._version = None


def adopt(rules: RuleStore, theirs: list[pb.Rule]) -> None:
    """Merge rules from other nodes into this node's `rules`. Log each rule that takes effect here,
    if an operator made it rather than a node.
    """
    for rule in rules.merge(theirs):
        if rule.author:
            fields = {"rule": rule.name, "author": rule.author}
            logger.info(
                "adopted the fleet's rule %r, made by %r",
                *fields.values(),
                extra={"fields": fields},
            )
