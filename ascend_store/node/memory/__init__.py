"""The memory tier: where each page is in the shared memory, who is using it, and when it is freed.

`memory_tier.MemoryTier` is the entry point for everything outside this package. A page is known by
its *row* in the index, which is valid until that page is dropped. An *unfinished* page has memory
but still lacks shards. Only a *present* page can hit. A *dropped* page has lost its key, and keeps
its memory until its last lease ends. A page is *retained* while a pin, keep or hold exempts it from
eviction, and *in transit* if it is stored only to pass from a prefill to a decode engine.

    memory_tier     Matching lookups, listing, and the operator's changes.
    leases          Read and write leases. `MemoryTier` inherits these methods.
    page_store      Adds and drops pages, so that the index, the allocator and all counters agree.
    allocation      Makes room for new pages, within the tenants' quotas.
    index           The hash table from key to row, with one numpy column for each property.
    page_classes    What many pages have in common: shape, namespace, tenant and maximum age.
    shapes          The keys of pages of which this node has only some shards.
    tenants         Each tenant's quota, usage and eviction order.
    retention       Exempts pages from eviction, for pins, keeps and holds.
    retention_set   The entries of one of those three kinds, with their expiry and limits.
    budget          The common limit on all memory that cannot be evicted.
    reaper          Frees expired, invalidated and unfinished pages in the background.
    seen_prefixes   Remembers recent prompts, to find where they fork.
    integrity       The error that the `check_integrity` methods raise.
    region          The shared memory itself, and the thread that faults it in.
"""
