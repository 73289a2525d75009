from ascend_store.protocol.no_store import forbids_storing as forbids_storing  # TEMPORARY
