"""Wrappers of the engine core, for events that vLLM does not report to a connector.

`engine_core` covers resets, sleep, weight updates and LoRA adapters. `idle` covers start-up and
an idle engine. Both call `ConnectorScheduler`. `spin_wait` keeps vLLM from spinning while it only
waits for loads. `../patches.py` gives the reason for each wrapper.
"""
