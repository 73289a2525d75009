from tests.support.vllm import media
from tests.support.vllm.engine import WORKER_IN_CORE


def test_a_media_uuid_never_names_a_stored_page(start, node, tmp_path):
    folder = media.save_llava_that_reads_text(tmp_path / "llava")
    engine = start(folder, max_num_batched_tokens=512, **media.LLAVA, **WORKER_IN_CORE)
    media.check_that_a_uuid_names_no_page(engine, node)
