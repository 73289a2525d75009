"""A second connector to run beside the pool's under vLLM's `MultiConnector`."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1 import base


def multi(*children, **fields):
    parent = {"kv_connector": "MultiConnector", "kv_role": children[0]["kv_role"], **fields}
    return parent | {"kv_connector_extra_config": {"connectors": list(children)}}


@dataclass
class Greeting(base.KVConnectorHandshakeMetadata):
    pass


class Sibling(base.KVConnectorBase_V1, base.SupportsHMA):
    """A connector with its own handshake and `kv_transfer_params`, which never has a hit."""

    supports_divergent_local_hybrid_hits = True

    def get_handshake_metadata(self):
        return Greeting()

    def set_xfer_handshake_metadata(self, metadata):
        self.greetings = list(metadata.values())

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, {"remote_host": "here"}

    def start_load_kv(self, *args, **kwargs):
        pass

    wait_for_layer_load = save_kv_layer = wait_for_save = update_state_after_alloc = start_load_kv
