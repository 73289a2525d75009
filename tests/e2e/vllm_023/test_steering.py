from tests.e2e.vllm.test_steering import (  # noqa: F401
    test_a_real_engine_is_seen_switched_and_invalidated_and_tells_a_router,
    test_token_ids_hash_to_the_engines_own_chain,
)
