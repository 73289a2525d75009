"""Test the memory tier's events, and its quotas, pins, maximum ages and invalidations."""

import random
from collections import Counter
from functools import partialmethod
from types import SimpleNamespace

import numpy as np
import pytest

from ascend_store.admin.handlers import pages as page_handlers
from ascend_store.core.backend import Result
from ascend_store.core.pages import PageOwner, PageShape, Tier
from ascend_store.core.reasons import Reason
from ascend_store.features.eviction_policies import EVICTIONS
from ascend_store.features.kv_events import handlers as event_handlers
from ascend_store.features.kv_events.event_log import PageEventLog
from ascend_store.features.miss_analysis.eviction_reasons import REASONS
from ascend_store.node.eviction import HEAD, EvictionPolicy
from ascend_store.node.memory import page_store as shelf_module
from ascend_store.node.memory.index import NONE, unpack
from ascend_store.node.memory.memory_tier import ClientLeases
from ascend_store.node.memory.page_store import SLICE_PAGES
from ascend_store.node.memory.tenants import MAX_TENANTS
from ascend_store.node.tiers.child_messages import TierOp
from ascend_store.protocol import wire
from ascend_store.v1 import admin_pb2 as pb
from tests.support.fakes.lower_tiers import Node
from tests.support.fakes.memory_tier import PAGE, chain, find, run, store, write
from tests.support.fakes.tenants import A, B, Memory, pin, retained, set_quota


def set_max_age(tier, namespace, age_s):
    rule = pb.Rule(name=f"max_age/{namespace}")
    if age_s:
        rule.max_age.age.FromSeconds(age_s)
    tier.rules.merge([tier.rules.dated(rule)])


def found(tier, keys):
    return "".join(str(int(row != NONE)) for row in tier.find(unpack(b"".join(keys))))


def fates(tier, keys):
    return [REASONS[code] for code in tier.reasons.of(unpack(b"".join(keys)))[0]]


def test_a_flood_evicts_idle_pages_but_not_a_tenants_reserved_bytes():
    tier, quiet = Memory(20), chain("quiet", 12)
    set_quota(tier, "a", reserved=5)
    store(tier, quiet, owner=A)
    for i in range(30):
        tier.now += 1
        assert store(tier, chain(i, 4), owner=B) == 4
    assert found(tier, quiet) == "1" * 5 + "0" * 7
    assert set(fates(tier, quiet[5:])) == {Reason.EVICTED}
    assert tier.usage() == {A: (5, 5 * PAGE, 0), B: (15, 15 * PAGE, 0)}


def test_a_tenant_below_its_reserve_takes_from_one_that_is_busier():
    tier, busy, old = Memory(10), chain("busy", 8), chain("old", 2)
    set_quota(tier, "a", reserved=6)
    store(tier, old, owner=A)
    tier.now += 1
    store(tier, busy, owner=B)
    store(tier, chain("new", 4), owner=A)
    assert (found(tier, old), found(tier, busy)) == ("11", "11110000")


def test_a_tenant_at_its_limit_replaces_its_own_pages_or_is_refused():
    node, old, new = Node(tiers=()), chain("old", 4), chain("new", 6)
    tier = node.memory
    set_quota(tier, "default", max_pages=4)
    assert node.save(old) is None
    assert node.save(new) is Reason.OVER_QUOTA
    assert (found(tier, new), tier.used_bytes) == ("111100", 4 * PAGE)
    assert set(fates(tier, old + new[4:])) == {Reason.OVER_QUOTA}
    assert node.load(run(old)) is Reason.OVER_QUOTA


def test_fetches_stay_within_the_quota():
    node, keys = Node(), chain("long", 40)
    set_quota(node.memory, "default", max_pages=8)
    node.backend.add(keys)
    assert node.load(run(keys)) is None
    assert node.memory.high_water <= 8 * PAGE
    (refusal,) = node.read(run(keys[:9]), every_page=True)
    assert refusal.error is Reason.NOT_HELD
    node.assert_nothing_left()


def test_a_tenant_beyond_the_limit_is_refused_until_another_has_no_pages():
    tier = Memory(2 * MAX_TENANTS)
    for i in range(MAX_TENANTS):
        assert store(tier, chain(i, 1), owner=PageOwner("n", str(i))) == 1
    assert store(tier, chain("late", 1), owner=A) == 0
    assert tier.why_no_room(run(chain("late", 1), owner=A)) is Reason.OVER_QUOTA
    tier.evict(tier.present(run(chain(7, 1))))
    assert store(tier, chain("late", 1), owner=A) == 1


def test_a_page_is_pinned_on_arrival_and_while_any_pin_names_it():
    tier, keys = Memory(12), chain("system", 4)
    pin(tier, "short", keys[:2])
    store(tier, keys, owner=A)
    pin(tier, "long", keys[:3])
    pin(tier, "short", [])
    assert store(tier, chain("flood", 12), owner=A) == 9
    assert tier.evict(tier.present(run(keys))) == (0, 0, 3)
    assert (found(tier, keys), tier.usage()[A].retained_bytes) == ("1110", 3 * PAGE)
    pin(tier, "long", [])
    store(tier, chain("more", 10), owner=A)
    assert (found(tier, keys), tier.retained_bytes) == ("1100", 0)


def test_pins_retain_the_pages_that_fit_when_the_limit_changes():
    tier, keys = Memory(16), chain("a", 10)
    store(tier, keys, owner=A)
    pin(tier, "p", keys)
    assert retained(tier, keys) == "1111111100"
    for quota, expected in [({"max_pages": 6}, 3), ({"pinned": 0}, 0), ({"pinned": 5}, 5)]:
        set_quota(tier, "a", **quota)
        tier.settle()
        assert retained(tier, keys) == ("1" * expected).ljust(10, "0")
    assert found(tier, keys) == "1111110000"


def test_a_partial_page_is_pinned_and_publishes_no_event():
    node, keys = Node(), chain("a", 3)
    pin(node.memory, "before", keys[:1])
    node.save(keys, shape=PageShape((PAGE, 0)))
    pin(node.memory, "after", keys[1:2])
    assert node.memory.retained_bytes == 2 * PAGE
    assert Tier.MEMORY not in {event.tier for event in node.memory.events.after(0, 99)}


def test_an_expired_page_is_never_served_and_its_reader_keeps_the_memory():
    tier, keys, reader = Memory(8), chain("a", 2), ClientLeases()
    set_max_age(tier, "", 60)
    store(tier, keys, owner=A)
    pin(tier, "p", keys)
    tier.now += 59
    (row,) = tier.read(reader, 1, run(keys[:1]))
    tier.now += 1
    assert find(tier, keys).prefix == b"\0\0"
    assert not len(tier.read(reader, 2, run(keys)))
    assert set(fates(tier, keys)) == {Reason.EXPIRED}
    store(tier, keys[:1], owner=A)
    assert tier.offsets(tier.present(run(keys[:1]))) != tier.offsets(row)
    tier.settle()
    assert (retained(tier, keys), tier.used_bytes) == ("10", 2 * PAGE)
    tier.end(reader, 1)
    assert tier.used_bytes == PAGE


def test_a_fetched_page_keeps_its_age():
    tier, keys = Memory(8), chain("a", 2)
    set_max_age(tier, "a", 60)
    tier.commit_fetch(
        tier.allocate_for_fetch(run(keys, owner=A), urgent=True), [tier.now - 10, tier.now - 50]
    )
    tier.now += 10
    assert found(tier, keys) == "10"


def test_an_invalidation_refuses_old_leases_and_drops_what_they_commit():
    node, keys, other = Node(tiers=()), chain("a", 6), chain("b", 2)
    tier = node.memory
    store(tier, keys[:2], owner=A)
    store(tier, other, owner=B)
    (reading,) = node.read(run(keys[:1], owner=A))
    (writing,) = node.ask(write(keys[2:4], owner=A))
    tier.rules.learn_epoch("a", 5)
    assert found(tier, keys + other) == "00000011"
    for request in (write(keys[4:], owner=A), wire.ReadLeaseRequest(runs=[run(keys, owner=A)])):
        assert node.ask(request)[0].error is Reason.INVALIDATED
    node.settle(3)
    assert tier.used_bytes == 5 * PAGE
    assert node.tiers.queues() == {
        "lookups": 0,
        "loads": 0,
        "saves": 0,
        "leases": 2,
        "oldest_lease_s": 3,
    }
    for grant in (reading, writing):
        node.tiers.leases.end(node.client_leases, grant.id, commit=True)
    assert (list(tier.usage()), node.tiers.queues()["leases"]) == ([B], 0)
    assert set(fates(tier, keys)) == {Reason.INVALIDATED}
    assert store(tier, chain("new", 2), owner=A._replace(epoch=5)) == 2


def test_a_page_that_is_not_saved_has_a_miss_reason():
    node, keys = Node(num_pages=4, tiers=()), chain("a", 3)
    tier = node.memory
    store(tier, keys[:2], num_shards=2)
    assert set(fates(tier, keys[:2])) == {Reason.SHARD_MISSING}
    store(tier, keys[:1], num_shards=2, shard=1)
    node.tiers.leases.end(node.client_leases, node.ask(write(keys[2:]))[0].id)
    node.settle(31)
    node.settle(31)
    assert fates(tier, keys) == [Reason.NOT_STORED, Reason.SHARD_MISSING, Reason.SAVE_SHED]
    assert tier.used_bytes == PAGE
    assert node.save(long := chain("long", 5)) is Reason.POOL_FULL
    node.tiers.leases.is_draining = True
    assert (node.save(keys[2:]), node.load(run(long[:4]))) == (Reason.DRAINING, None)
    assert fates(tier, [long[4], keys[2]]) == [Reason.SAVE_SHED, Reason.DRAINING]


@pytest.mark.parametrize(
    "change",
    [
        lambda tier: tier.rules.learn_epoch("a", 1),
        lambda tier: set_max_age(tier, "a", 1),
        lambda tier: set_quota(tier, "a", max_pages=1),
    ],
)
def test_a_rule_takes_effect_in_slices(change, monkeypatch):
    monkeypatch.setattr(shelf_module, "_SCAN_ROWS", 700)
    tier = Memory(2000)
    store(tier, chain("a", 2000), owner=A)
    tier.now += 1
    change(tier)
    sizes = [tier.num_pages]
    while tier.reaper.has_more:
        tier.reaper.advance(0)
        sizes.append(tier.num_pages)
    assert (sizes[0], -np.diff(sizes).min()) == (2000, SLICE_PAGES)
    assert sizes[-1] <= 1


def test_room_for_a_large_page_is_made_over_several_turns():
    node = Node(num_pages=2000, tiers=())
    store(node.memory, chain("small", 2000))
    request = write(chain("large", 1), size=1500 * PAGE)
    request.wait_s = 1
    answers = node.ask(request)
    assert (answers, node.tiers.has_more, node.memory.num_pages > 1400) == ([], True, True)
    while node.tiers.has_more:
        node.tiers.advance()
    assert (answers[0].error, node.memory.num_pages) == (None, 500)


def test_best_first_yields_pinned_pages_and_then_the_most_recent_of_any_tenant():
    tier, chains = Memory(16), [chain(i, 3) for i in range(4)]
    for keys, owner in zip(chains, (A, B, A, B), strict=True):
        tier.now += 1
        store(tier, keys, owner=owner)
    pin(tier, "p", chains[0][:1])
    best = [pages.keys for rows in tier.best_first(6 * PAGE) for pages in tier.pages(rows)]
    assert b"".join(best) == b"".join(chains[0][:1] + chains[3] + chains[2][:2])


def finish(work, between=lambda: None):
    try:
        while True:
            next(work)
            between()
    except StopIteration as end:
        return end.value


def ask(tier, method, request):
    context = SimpleNamespace(name="n", memory=tier, events=tier.events)
    handlers = page_handlers.handlers(context) | event_handlers.handlers(tier.events)
    return finish(handlers[method](request, SimpleNamespace(prompts=())))


def test_a_drain_rewrites_what_a_tier_has_lost_and_reports_failure():
    node, keys = Node(), chain("a", 6)
    node.save(keys)
    context = SimpleNamespace(
        name="n",
        node=node.tiers,
        memory=node.memory,
        clock=lambda: node.now,
        settings=SimpleNamespace(grace_period=600),
    )

    def drain():
        work = page_handlers.handlers(context)["Drain"](pb.DrainRequest(), None)
        return finish(work, node.settle)

    node.backend.shards.remove((keys[3], 0))
    assert drain().drained
    assert node.backend.asked(TierOp.PUT) == [*keys, keys[3]]
    node.backend.shards.clear()
    node.backend.put_result = Result.FULL
    assert not drain().drained
    node.backend.add(keys)
    assert drain().drained


def test_an_event_reader_that_falls_behind_sees_the_gap_and_catches_up(monkeypatch):
    monkeypatch.setattr(PageEventLog, "__init__", partialmethod(PageEventLog.__init__, size=64))
    monkeypatch.setattr(shelf_module, "_SCAN_ROWS", 16)
    chance, tier, chains = random.Random(0), Memory(50), [chain(i, 9) for i in range(20)]
    parents = {key: keys[i - 1] if i else b"" for keys in chains for i, key in enumerate(keys)}
    index, place, gaps = {}, pb.WatchEventsRequest(stream_id="an earlier node's"), 0
    place.after_sequence = 3

    def churn(count):
        for keys in chance.choices(chains, k=count):
            at = chance.randrange(8)
            store(tier, keys[at : at + 3], parents[keys[at]], owner=chance.choice([A, B]))
            tier.evict(tier.present(run(chance.sample(keys, 1))))

    for _ in range(60):
        churn(chance.choice([1, 3, 40]))
        while place.after_sequence != tier.events.sequence or not gaps:
            batch = ask(tier, "WatchEvents", place)
            place.stream_id, place.after_sequence = batch.stream_id, batch.sequence
            for event in batch.events:
                index[event.page.block_hash] = event.page.parent_block_hash
                if event.removed:
                    del index[event.page.block_hash]
            if batch.gap:
                index, token, gaps = {}, "", gaps + 1
                for i in range(99):
                    listed = ask(
                        tier, "ListPages", pb.ListPagesRequest(page_size=7, page_token=token)
                    )
                    index |= {page.block_hash: page.parent_block_hash for page in listed.pages}
                    if not i:
                        place.after_sequence = listed.sequence
                    if not (token := listed.next_page_token):
                        break
                    churn(1)
        assert index == {key: parents[key] for key in parents if found(tier, [key]) == "1"}
    assert 5 < gaps < 50


class Model:
    """A naive model of the memory tier, for pages that have one size and no parents."""

    def __init__(self, capacity):
        self.capacity, self.quotas, self.pins, self.ages = capacity, {}, {}, {}
        self.pages = {}
        """By key: tenant, time of storing, and of the last use."""

    def of(self, tenant):
        return [key for key, page in self.pages.items() if page[0] == tenant]

    def coldest(self, tenants):
        free = [key for t in tenants for key in self.of(t) if key not in self.pins.values()]
        return min(free, key=lambda key: self.pages[key][2], default=None)

    def store(self, key, tenant, now):
        limit, reserved = self.quotas.get(tenant, (0, 0))
        if key in self.pages:
            return
        if limit and len(self.of(tenant)) >= limit:
            del self.pages[self.coldest([tenant])]
        elif len(self.pages) == self.capacity:
            others = {t for t in "abc" if len(self.of(t)) > self.quotas.get(t, (0, 0))[1]}
            others -= {tenant}
            is_within = len(self.of(tenant)) < reserved
            victim = self.coldest(others if is_within else others | {tenant})
            if (victim := victim or self.coldest([tenant])) is None:
                return
            del self.pages[victim]
        self.pages[key] = [tenant, now, now]

    def settle(self, now):
        for key, (tenant, stored_at, _) in list(self.pages.items()):
            if now - stored_at >= (self.ages.get(tenant) or 1e9):
                del self.pages[key]
        for tenant, (limit, _) in self.quotas.items():
            while limit and len(self.of(tenant)) > limit:
                del self.pages[self.coldest([tenant])]


@pytest.mark.parametrize("seed", range(2))
def test_the_memory_agrees_with_a_naive_model(seed):
    chance, tier, model, epochs = random.Random(seed), Memory(24), Model(24), Counter()
    for _ in range(1500):
        tier.settle(1)
        model.settle(tier.now)
        tenant, dice = chance.choice("aabbbc"), chance.random()
        (key,) = chain((tenant, epochs[tenant], chance.randrange(20)), 1)
        if dice < 0.6:
            store(tier, [key], owner=PageOwner(tenant, tenant, epochs[tenant]))
            model.store(key, tenant, tier.now)
        elif dice < 0.85:
            assert find(tier, [key]).prefix[0] == (key in model.pages)
            model.pages.get(key, [0] * 3)[2] = tier.now
        elif dice < 0.9:
            before = model.pins.get(pin_id := chance.choice("pq"))
            pin(tier, pin_id, [key])
            model.pins[pin_id] = key
            if before not in model.pins.values():
                model.pages.get(before, [0] * 3)[2] = tier.now
        elif dice < 0.95:
            model.quotas[tenant] = chance.choice([0, 0, 4, 12]), chance.choice([0, 4, 11])
            set_quota(tier, tenant, *model.quotas[tenant])
        elif dice < 0.97:
            model.ages[tenant] = chance.choice([0, 0, 40])
            set_max_age(tier, tenant, model.ages[tenant])
        elif dice < 0.975:
            epochs[tenant] += 1
            tier.rules.learn_epoch(tenant, epochs[tenant])
            model.pages = {key: page for key, page in model.pages.items() if page[0] != tenant}
        tier.settle()
        model.settle(tier.now)
        assert found(tier, model.pages) == "1" * tier.num_pages
    assert all(tier.counts[f"pages_removed.{why}"] for why in ("evicted", "over_quota", "expired"))


class Arbitrary:
    """A policy unlike LRU, which checks that its caller obeys the `TenantEvictor` contract."""

    def __init__(self):
        self.rows, self.version = set(), 0

    def add(self, row, parent):
        assert row not in self.rows and parent in {HEAD, NONE, *self.rows}
        self.rows.add(row)
        self.version += 1

    def use(self, rows):
        assert self.rows.issuperset(rows.tolist())
        self.version += 1

    def remove(self, row):
        self.rows.remove(row)

    def victims(self, parent):
        version = self.version
        for row in sorted(self.rows - {parent}, key=lambda row: hash((row, version))):
            assert version == self.version and row in self.rows
            yield row


class Arbitrarily(EvictionPolicy):
    def new_evictor(self):
        return Arbitrary()


@pytest.mark.parametrize(("seed", "eviction"), [(0, Arbitrarily), (1, EVICTIONS["learned"])])
def test_the_state_stays_consistent_under_random_operations(seed, eviction):
    chance, tier, epochs = random.Random(seed), Memory(60, eviction), Counter()
    client, index, held, claims, walks, sequence = ClientLeases(), set(), {}, [], [], 0
    set_quota(tier, "a", reserved=12)
    for step in range(1, 2500):
        tier.now += 0.1
        tenant, number, at = chance.choice("abc"), chance.randrange(6), chance.randrange(6)
        keys = chain((tenant, epochs[tenant], number), 9)
        options = {"size": (1 + number % 3) * PAGE, "num_shards": 1 + number % 2}
        options["owner"] = PageOwner(tenant, tenant, epochs[tenant])
        some, parent = keys[at : at + 3], keys[at - 1] if at else b""
        pages, reserved = run(some, parent, **options), tier.store.tenants.get("a").used_bytes
        match chance.choices(range(12), [30, 40, 10, 8, 4, 6, 4, 2, 3, 1, 20, 1])[0]:
            case 0:
                request = write(some, parent, shard=chance.randrange(1 + number % 2), **options)
                tier.write(client, request, urgent=chance.random() < 0.5)
                if tenant != "a" and not tier.store.classes.expiring:
                    assert tier.store.tenants.get("a").used_bytes >= min(reserved, 12 * PAGE)
            case 1 if client.leases:
                tier.end(client, chance.choice(list(client.leases)), chance.random() < 0.9)
            case 2:
                find(tier, keys)
            case 3:
                tier.read(client, -step, pages)
            case 4:
                claims.append(tier.allocate_for_fetch(pages, urgent=True))
            case 5 if claims:
                rows = claims.pop()
                tier.commit_fetch(rows[1:])
                for row in rows[:1].tolist():
                    tier.abandon_fetch(row)()
            case 6:
                pin(tier, chance.choice("pqr"), keys[:at])
            case 7:
                set_quota(tier, chance.choice("bc"), chance.choice([0, 8, 30]))
                set_max_age(tier, tenant, chance.choice([0, 0, 0, 9]))
            case 8:
                tier.evict(tier.present(pages))
            case 9 if chance.random() < 0.4:
                epochs[tenant] += 1
                tier.rules.learn_epoch(tenant, epochs[tenant])
            case 10:
                tier.reaper.advance(tier.now)
            case 11:
                walks.append(tier.best_first(30 * PAGE))
                next(walks[-1], None)
        if walks and chance.random() < 0.2:
            walks.pop(0).close()

        page_store, offsets = tier.store, tier._index.offset
        rows = np.flatnonzero(tier._index.class_number).tolist()
        tier.check_integrity()
        totals = np.sum([(0, 0, 0), *tier.usage().values()], 0).tolist()
        assert totals == [tier.num_pages, tier.used_bytes, tier.retained_bytes]
        assert tier.retained_bytes <= 30 * PAGE
        for lease_id, lease in client.leases.items():  # its memory goes to no other page
            now = [(offsets[row], page_store.index.keys([row]).tobytes()) for row in lease.rows]
            assert held.setdefault(lease_id, now) == now and set(lease.rows) <= set(rows)
        for event in tier.events.after(sequence, 999):
            assert (event.key in index) == bool(event.reason)
            index ^= {event.key}
        sequence = tier.events.sequence
        assert len(index) == tier.num_pages

    walks.clear()
    tier.disconnect(client)
    for rows in claims:
        tier.commit_fetch(rows)
    assert tier.counts["pages_stored"] > 200
    set_max_age(tier, "", 1)
    tier.settle(2)
    assert (tier.used_bytes, tier.usage(), tier.leased_bytes) == (0, {}, 0)
    for each in tier.store.tenants:
        assert not list(each.evictor.victims(HEAD)) and not each.retained_bytes
