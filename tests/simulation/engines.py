"""An engine that schedules as vLLM does, over the real store scheduler, workers and clients."""

import copy
from dataclasses import dataclass, field
from functools import partial

from ascend_store.core.jobs import ABSENT, JobOutcome
from ascend_store.core.math import cdiv
from ascend_store.core.pages import Tier
from ascend_store.core.specs import Kind
from ascend_store.features.hints.request_hints import HintPlugin
from ascend_store.features.kv_events.tracker import KVEventTracker
from ascend_store.pool_client.lookup_client import NodeLookupClient
from ascend_store.pool_client.transfer_client import NodeTransferClient
from ascend_store.scheduler.request import RequestInfo
from ascend_store.scheduler.save_plan import SavePolicy
from ascend_store.scheduler.stats_reporter import StatsReporter
from ascend_store.scheduler.store_scheduler import StoreScheduler
from ascend_store.worker.worker import Worker
from tests.simulation.blocks import Blocks, Device, Stream
from tests.simulation.kernel import Executor, Process, Violation, kernel, wait_for_futures

_OUTAGES = [f"{part}_{state}" for part in ("node", "disk", "backend") for state in ("down", "late")]
_UNFINISHED = -1
"""The tag of a block that is not full yet."""


@dataclass(eq=False)
class Request:
    id: str
    text: list
    """The block hashes of the request's prompt and of all that it will generate."""
    num_prompt_tokens: int
    num_final_tokens: int
    adapter: str
    hint: object
    block_hashes: list = field(default_factory=list)
    num_tokens: int = 0
    num_computed: int = 0
    num_local: int = 0
    fork: int = 0
    tables: list = field(default_factory=list)
    ends: list = field(default_factory=list)
    """The positions at which the request's steps have ended. Only these have a Mamba state."""
    has_ended: bool = False


class Engine:
    def __init__(self, name, rig, nodes, runtime, watcher=None):
        """Start an engine. `nodes` has the node of each rank.

        A `watcher` is notified of every save and every successful load. An engine with a watcher
        saves everything, and has no hits in its own cache.
        """
        rng = kernel.rng
        self.name, self.rig, self.nodes, self.spec = name, rig, nodes, rig.spec
        self.tenant = "other" if rng.random() < 0.05 else "default"
        self._save_policy = rng.choice(
            [*[SavePolicy()] * 14, SavePolicy(output=False), SavePolicy(prompt=False)]
        )
        self._chunk_tokens = rng.choice([100, 256, 512, 512])
        self._num_blocks = int(rig.blocks_per_request * rng.choice([1, 1, 1.5, 3]))
        self._reserves_hits, self._tracks_kv_events = rng.random() < 0.2, rng.random() < 0.1
        self._runtime, self._watcher = runtime, watcher
        if watcher is not None:
            self.tenant, self._save_policy = "default", SavePolicy()
        kernel.note(name, f"TP {rig.tp} PP {rig.pp}", *(n.name for n in nodes), rig.spec)
        self.process = None
        self.start()

    def start(self):
        if self.process is not None and self.process.is_alive:
            return
        self.process, self.store = Process(self.name), None
        self._arrivals, self._waiting, self._running, self._loading = [], [], [], {}
        self.requests = []
        kernel.spawn(self.process, self._run)

    def submit(self, request):
        self._arrivals.append(request)
        self.requests.append(request)
        self.process.work_ended.notify_all()

    def connections(self):
        """Return each open connection to a node, with whether a copy depends on it."""
        if self.store is None:
            return []
        attachments = filter(None, (pool._attachment for pool in self._transfer_clients))
        pairs = [(each._connection, bool(each._num_leases)) for each in attachments]
        pairs.append((self._lookup_client._connection, False))
        return [pair for pair in pairs if pair[0] is not None and not pair[0].ended]

    def leftovers(self):
        """Return the counts of all that an idle engine should not hold, by name."""
        if self.store is None or not self.process.is_alive:
            return {"not running": 1}
        if self._lookup_client._connection is not None:
            self.store.on_idle()
        self._blocks.check_free(self._blocks.free)
        jobs, connections = self.store.jobs, [each for each, _ in self.connections()]
        return {
            "blocks": self._blocks.num_blocks - len(self._blocks.free),
            "requests": len(self.store._requests),
            "jobs": len(jobs) + sum(len(worker._running) for worker in self._workers),
            "miscounted jobs": abs(jobs.num_loads) + abs(jobs.num_referenced_blocks),
            "tickets": len(self._lookup_client._tickets),
            "unanswered requests": sum(
                len(each._unanswered) + len(each._imminent) for each in connections
            ),
            "unread replies": sum(len(each._answers) for each in connections),
        }

    def num_tokens_unserved(self):
        """Return how many tokens have missed because the node or a tier was down or late."""
        totals = self.store.totals() if self.store else {}
        return sum(totals.get(f"tokens_missed.{reason}", 0) for reason in _OUTAGES)

    def count(self):
        for name, count in self.store.totals().items():
            if name.startswith(("tokens_hit.", "tokens_missed.", "saves_dropped.")):
                kernel.counts[name] += count

    def _run(self):
        self._attach()
        while True:
            self._step()
            if not self._running and not self._arrivals:
                is_busy = self._waiting or len(self.store.jobs)
                self.process.work_ended.wait(0.01 if is_busy else None)

    def _attach(self):
        rig, nodes = self.rig, self.nodes
        self._blocks, self._stream = Blocks(rig.words, self._num_blocks), Stream()
        self._caches = [copy.copy(cache) for cache in rig.caches]
        for cache in self._caches:
            cache.device = Device(cache.device, self._stream)
        self._transfer_clients = [
            NodeTransferClient(node.settings, runtime=self._runtime) for node in nodes
        ]
        self._workers = [
            Worker(
                pool,
                rank,
                clock=kernel.monotonic,
                new_executor=Executor,
                wait_for_futures=wait_for_futures,
            )
            for rank, pool in enumerate(self._transfer_clients)
        ]
        self._lookup_client = NodeLookupClient(nodes[0].settings, runtime=self._runtime)
        shards = rig.shards(tuple(map(nodes.index, nodes)))
        stats = StatsReporter(self._lookup_client, kernel.monotonic())
        plugins = [HintPlugin(self._lookup_client, stats.counts, kernel.rng.randbytes)]
        if self._tracks_kv_events:
            plugins.append(KVEventTracker(self.spec, Tier.DISK, kernel.monotonic))
        self.store = StoreScheduler(
            self.spec,
            shards,
            self._lookup_client,
            self._blocks,
            kernel.monotonic,
            stats=stats,
            plugins=plugins,
        )
        self.store.reserve_hits = self._reserves_hits
        scope, namespace_info = rig.scope(self.tenant, "")
        self._lookup_client.describe(
            "model", "kv_both", scope.namespace, namespace_info, self.name, self._tracks_kv_events
        )
        self._load_failures = {}
        self.process.on_exit.append(self.count)

    def _step(self):
        while self._arrivals:
            request = self._arrivals.pop(0)
            self._grow(request, request.num_prompt_tokens)
            self._waiting.append(request)
            self.store.on_new_request(self._prompt(request))
        self._disturb()
        ends, is_short = self._schedule_running()
        if not is_short:
            ends |= self._schedule_waiting()
        for request, end in ends.items():
            self.store.on_tokens_scheduled(request.id, end)
        jobs = self.store.take_jobs()
        self._submit([self._checked_load(job) for job in jobs if job.is_load])
        self._stream.num_queued += 1
        self._submit([job for job in jobs if not job.is_load])
        kernel.sleep(30 * kernel.moment() if ends else 0.01 if is_short else 0)
        for request, end in ends.items():
            self._fill(request, request.num_computed, end)
        self._stream.num_done += 1
        self._stream.moved.notify_all()
        for request, end in ends.items():
            self._computed(request, end)
        for worker in self._workers:
            if worker._running and not kernel.strikes("late outcome"):
                self._collect(worker)

    def _disturb(self):
        for request in [*self._waiting, *self._loading.values(), *self._running]:
            if not request.has_ended and kernel.strikes("abort", request.id):
                self._finish(request)
        if self._running and kernel.strikes("preemption"):
            self._preempt(kernel.rng.choice(self._running))
        if self.store.jobs.num_referenced_blocks and kernel.strikes("cache reset", self.name):
            self._submit(self.store.take_jobs())
            for worker in self._workers:
                worker.wait_for_all(kernel.a_while() / 50)
                worker.saves_cancelled_through = self.store.jobs.last_job_id
                self._collect(worker)
            self.store.release_blocks()

    def _schedule_running(self):
        """Return where each running request's step ends, and whether any lacked blocks."""
        ends, is_short = {}, False
        for request in list(self._running):
            if request not in self._running:
                break
            self._free_behind(request)
            end = self._chunk_end(request)
            while not self._allocate(request, request.num_computed, end):
                is_short = True
                if self._running[-1] is self._running[0]:
                    return ends, True  # saves and loads have the rest, and must give it back
                kernel.count("preempted for blocks", self._running[-1].id)
                self._preempt(self._running[-1])
                if request not in self._running:
                    return ends, True
            ends[request] = end
        return ends, is_short

    def _schedule_waiting(self):
        ends = {}
        for request in list(self._waiting):
            num_local = 0
            if kernel.rng.random() < 0.2 and self._watcher is None:
                num_local = self.spec.align(kernel.rng.randrange(request.num_tokens - 1))
            if (
                match := self.store.get_num_new_matched_tokens(self._prompt(request), num_local)
            ) is None:
                continue
            start, request.fork = num_local + match.num_tokens, match.fork
            request.num_computed, request.num_local = start, num_local
            end = start if match.num_tokens else self._chunk_end(request)
            request.tables, request.ends = [[] for _ in self.spec.groups], [start]
            if not self._allocate(request, start, end):
                request.num_computed = 0
                break
            kernel.note(request.id, "admitted with", num_local, "+", match.num_tokens)
            self._fill(request, 0, num_local)
            self._waiting.remove(request)
            tables = partial(self._targets, request), partial(self._sources, request)
            self.store.update_state_after_alloc(
                request.id, match.num_tokens, *tables, self._save_policy
            )
            if match.num_tokens:
                self._loading[request.id] = request
            else:
                self._running.append(request)
                ends[request] = end
        return ends

    def _chunk_end(self, request):
        """Return where the request's next step ends. A Mamba model stops at resume points."""
        start, spec = request.num_computed, self.spec
        stops = [request.num_tokens, start + self._chunk_tokens]
        if any(group.kind is Kind.STATE for group in spec.groups):
            stops += [request.fork, spec.longest_hit(request.num_prompt_tokens)]
        return min(stop for stop in stops if stop > start)

    def _allocate(self, request, start, end):
        """Allocate the blocks to resume at `start` and to compute up to `end`: all, or none."""
        wanted = []
        for group, table in zip(self.spec.groups, request.tables, strict=True):
            stop = cdiv(end, group.block_size)
            table += [ABSENT] * (stop - len(table))
            fresh = range(start // group.block_size, stop)
            fresh = fresh[-1:] if group.kind is Kind.STATE else fresh
            indices = (*group.blocks_to_resume(start), *fresh)
            wanted += [(table, at) for at in indices if table[at] == ABSENT]
        if len(wanted) > len(self._blocks.free):
            return False
        for (table, at), block in zip(wanted, self._blocks.take(len(wanted)), strict=True):
            table[at] = block
        request.ends.append(end)
        return True

    def _free_behind(self, request):
        for group, table in zip(self.spec.groups, request.tables, strict=True):
            stop = group.blocks_to_resume(request.num_computed).start
            self._blocks.release([block for block in table[:stop] if block != ABSENT])
            table[:stop] = [ABSENT] * stop

    def _free(self, request):
        self._blocks.release([b for table in request.tables for b in table if b != ABSENT])
        request.tables, request.num_computed = [], 0

    def _targets(self, request, group, start, stop):
        blocks = request.tables[group][start:stop] if request.tables else []
        return blocks + [ABSENT] * (stop - start - len(blocks))

    def _sources(self, request, group, start, stop):
        blocks, size = (
            self._targets(request, group, start, stop),
            self.spec.groups[group].block_size,
        )
        if self.spec.groups[group].kind is not Kind.STATE:
            return blocks
        return [
            b if at * size in request.ends else ABSENT for at, b in enumerate(blocks, start + 1)
        ]

    def _tag(self, request, group, index, num_tokens):
        """Return the tag that a block must hold once `num_tokens` tokens are computed."""
        end = (index + 1) * group.block_size
        if end > num_tokens:
            return _UNFINISHED
        tokens = int.from_bytes(request.text[end // self.spec.hash_block_size - 1][:7], "little")
        return tokens + len(request.adapter) + len(self.tenant)  # other weights, other bytes

    def _fill(self, request, start, end):
        for g, (group, table) in enumerate(zip(self.spec.groups, request.tables, strict=True)):
            indices = range(start // group.block_size, cdiv(end, group.block_size))
            indices = indices[-1:] if group.kind is Kind.STATE else indices
            if indices := [at for at in indices if table[at] != ABSENT]:
                tags = [self._tag(request, group, at, end) for at in indices]
                self.rig.fill(g, [table[at] for at in indices], tags)

    def _check(self, request):
        """Check every block that the request's next step would read."""
        position = request.num_computed
        for g, (group, table) in enumerate(zip(self.spec.groups, request.tables, strict=True)):
            if indices := group.blocks_to_resume(position):
                tags = [self._tag(request, group, at, position) for at in indices]
                if wrong := self.rig.wrong_blocks(g, [table[at] for at in indices], tags):
                    raise Violation("wrong bytes", f"{request.id} has them in the blocks {wrong}")

    def _checked_load(self, job):
        """Check that a load spares the blocks of the engine's own hit, which others may read."""
        request = self._loading[job.request_id]
        for g, (group, table) in enumerate(zip(self.spec.groups, request.tables, strict=True)):
            own = {*table[: request.num_local // group.block_size]} - {ABSENT}
            if any(own.intersection(run.block_ids[g]) for run in job.runs):
                raise Violation("wrong bytes", f"{request.id} loads into blocks that it has")
        return job

    def _computed(self, request, end):
        request.num_computed = end
        if end >= request.num_final_tokens:
            self._check(request)
            self._finish(request)
        elif end == request.num_tokens:  # one step stands for the tokens up to the next boundary
            boundary = self.spec.align(end) + self.spec.alignment
            self._grow(request, min(request.num_final_tokens, boundary))

    def _grow(self, request, num_tokens):
        request.num_tokens = num_tokens
        num_hashes = (num_tokens - self.spec.lookahead) // self.spec.hash_block_size
        request.block_hashes += request.text[len(request.block_hashes) : max(0, num_hashes)]

    def _prompt(self, request):
        scope, _ = self.rig.scope(self.tenant, request.adapter)
        sizes = request.num_tokens, request.num_prompt_tokens
        return RequestInfo(
            request.id, scope, request.block_hashes, *sizes, event_source=request, hint=request.hint
        )

    def _preempt(self, request):
        kernel.note(request.id, "preempted")
        self._running.remove(request)
        self._free(request)
        self.store.request_preempted(request.id)
        self._waiting.insert(0, request)

    def _finish(self, request):
        kernel.count("requests ended", request.id)
        request.has_ended = True
        self.requests.remove(request)
        self.store.request_finished(request.id, request.num_computed)
        if request.id not in self._loading:  # a load's blocks are kept until it has ended
            (self._running if request in self._running else self._waiting).remove(request)
            self._free(request)

    def _submit(self, jobs):
        for job in jobs if self._watcher else ():
            if not job.is_load:
                self._watcher.saves(job)
        for worker, cache in zip(self._workers, self._caches, strict=True) if jobs else ():
            worker.submit(jobs, cache)

    def _collect(self, worker):
        for job, failure in worker.take_ended():
            kernel.note(job.request_id, "load" if job.is_load else "save", job.id, failure or "ok")
            self.store.update_from_outcomes([JobOutcome(job.id, failure)])
            if job.is_load:
                self._load_failures.setdefault(job.id, []).append(failure)
                if len(self._load_failures[job.id]) == len(self._workers):
                    self._end_load(job, has_failed=any(self._load_failures.pop(job.id)))

    def _end_load(self, job, has_failed):
        request = self._loading.pop(job.request_id)
        if not has_failed:
            self._check(request)
            kernel.count("loads checked", request.id)
            if self._watcher is not None:
                self._watcher.has_loaded(job)
            own = self.store.shards.layout_entry.layout
            if any(run.plan.shapes[0].layout != own for run in job.runs):
                kernel.count("loads from another layout")
            if self.store.shards.spans_nodes:
                kernel.count("loads across nodes")
        if has_failed or request.has_ended:
            self._free(request)
        if not request.has_ended:
            (self._waiting if has_failed else self._running).append(request)
