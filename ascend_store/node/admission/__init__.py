"""Decides whether a load from a lower tier can succeed, before its request has waited for it.

    fetch_room       How much memory a tenant could get for fetched pages.
    load_admission   Lets only as many loads fetch as a tier can deliver in time.

`LeaseScheduler` asks both twice. At a lookup it passes their answers on to the engine, which may
then decline the hit. At the load it refuses at once what cannot succeed.
"""
