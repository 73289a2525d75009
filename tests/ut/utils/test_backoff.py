from ascend_store.utils.backoff import Backoff


def test_the_delay_doubles_up_to_the_maximum():
    backoff, delays = Backoff(1, 5), []
    for _ in range(5):
        backoff.record_failure(100)
        delays.append(backoff.retry_at - 100)
    assert delays == [1, 2, 4, 5, 5]


def test_an_attempt_is_due_at_first_and_after_the_delay():
    backoff = Backoff(1, 5)
    assert backoff.is_due(0)
    backoff.record_failure(10)
    assert not backoff.is_due(10.9)
    assert backoff.is_due(11)


def test_postponing_does_not_lengthen_the_delay():
    backoff = Backoff(1, 5)
    backoff.postpone(10)
    backoff.postpone(20)
    assert backoff.retry_at == 21


def test_a_reset_forgets_the_failures():
    backoff = Backoff(1, 5)
    backoff.record_failure(10)
    backoff.reset()
    assert backoff.is_due(10)
    backoff.record_failure(10)
    assert backoff.retry_at == 11
