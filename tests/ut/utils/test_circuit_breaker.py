import logging

import pytest

from ascend_store.utils.circuit_breaker import CircuitBreaker
from ascend_store.utils.outage_log import OutageLog

logger = logging.getLogger(__name__)


def test_only_a_change_from_up_to_down_is_an_outage():
    breaker = CircuitBreaker("the disk", logger)
    breaker.record_failure(0, "refused")
    assert (breaker.is_up, breaker.num_outages, breaker.error) == (False, 0, "refused")
    breaker.record_success(1)
    assert (breaker.is_up, breaker.error) == (True, "")
    breaker.record_failure(2, "reset")
    breaker.record_failure(3, "refused")
    assert (breaker.is_up, breaker.num_outages) == (False, 1)


@pytest.mark.parametrize(("up_for_s", "delay_s"), [(1, 4), (31, 0.25)])
def test_the_delay_is_reset_only_by_a_service_that_stays_up(up_for_s, delay_s):
    breaker = CircuitBreaker("the disk", logger)
    for _ in range(9):
        breaker.record_failure(0, "refused")
    breaker.record_success(0)
    breaker.record_failure(up_for_s, "reset")
    assert breaker.backoff.retry_at == up_for_s + delay_s


def test_an_outage_is_logged_when_it_begins_and_ends(caplog):
    caplog.set_level(logging.INFO)
    breaker = CircuitBreaker("the disk", logger)
    breaker.record_success(0)
    breaker.record_failure(1, "reset")
    breaker.record_failure(2, "refused")
    breaker.record_success(3)
    assert caplog.messages == ["the disk is down: reset", "the disk is up again"]


def test_an_outage_log_can_warn_of_each_new_error(caplog):
    caplog.set_level(logging.INFO)
    log = OutageLog(logger, down="no memory:", logs_each_new_error=True)
    for error in ("full", "full", "refused", ""):
        log.record(error)
    assert caplog.messages == ["no memory: full", "no memory: refused"]
