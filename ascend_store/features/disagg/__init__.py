"""Prefill/decode disaggregation, in which a request's KV moves through the pool's ordinary pages.

In the engines, `prefill.py` and `decode.py` are the two sides of one request. They implement the
interfaces of `scheduler/transfer.py`. `params.py` has the parameters that prefill sends to decode,
and `scheduler.py` has the state that one engine's transfers share. On the node, `transfer_holds.py`
holds the pages until the decode engine has read them.
"""
