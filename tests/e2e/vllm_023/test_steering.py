import pytest

from tests.support.vllm.steering import check_block_hashes_match, check_operator_controls_engine


@pytest.mark.parametrize("algorithm", ["sha256", "sha256_cbor", "xxhash", "xxhash_cbor"])
def test_token_ids_hash_to_the_engines_own_chain(algorithm, monkeypatch):
    check_block_hashes_match(algorithm, monkeypatch)


def test_a_real_engine_is_listed_switched_and_invalidated_and_publishes_kv_events(start, nodes):
    check_operator_controls_engine(start, nodes)
