from itertools import islice

import pytest

from headrace_broker.backoff import Backoff


@pytest.mark.parametrize(
    ("backoff", "expected"),
    [
        (Backoff(0.25, 3.0), [0.25, 0.5, 1.0, 2.0, 3.0, 3.0]),
        (Backoff(1.0, 100.0, factor=3), [1.0, 3.0, 9.0, 27.0, 81.0, 100.0]),
        (Backoff(5.0, 2.0), [2.0] * 6),
        (Backoff(0.0, 2.0), [0.0] * 6),
    ],
)
def test_a_count_a_previous_delay_and_an_iterator_give_the_same_delays(backoff, expected):
    assert [backoff.delay_s(retries) for retries in range(6)] == expected
    assert [backoff.next_s(previous) for previous in [0.0, *expected[:-1]]] == expected
    assert list(islice(backoff.delays(), 6)) == expected


def test_the_delay_stays_at_its_cap_after_any_number_of_failures():
    backoff = Backoff(0.1, 5.0)
    assert {backoff.delay_s(retries) for retries in (100, 1023, 1024, 10**4, 10**400)} == {5.0}
    assert set(islice(backoff.delays(), 6, 5000)) == {5.0}
    assert Backoff(0.0, 5.0).delay_s(10**4) == 0.0


def test_jitter_spreads_the_capped_delay_and_does_not_accumulate():
    backoff = Backoff(1.0, 4.0, jitter=(0.75, 1.25))
    counted = [backoff.delay_s(9) for _ in range(1000)]
    iterated = list(islice(backoff.delays(), 2, 1002))
    for delays in counted, iterated:
        assert 3.0 <= min(delays) < 3.5
        assert 4.5 < max(delays) <= 5.0
    assert backoff.next_s(1.0) == 2.0
