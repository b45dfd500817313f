"""Time limits on the user's code, and signals that it swallows."""

import contextlib
import signal
import time

import pytest

from offbeat import RunError
from offbeat.timeouts import call_timeout
from offbeat.training.interrupts import Interrupts


def test_a_later_timeout_does_not_take_away_an_earlier_ones_limit():
    with call_timeout("First", 0.2) as first, call_timeout("Second", 0.2) as second:
        for watched, name in ((first, "First"), (second, "Second")):
            with pytest.raises(RunError, match=f"{name} has not answered"):
                watched(time.sleep)(600)


def test_a_calls_limit_holds_inside_a_call_with_a_longer_one():
    with (
        call_timeout("Outer", 0.2) as outer,
        call_timeout("Inner", 600) as inner,
        pytest.raises(RunError, match="Outer has not"),
    ):
        outer(inner(time.sleep))(600)


def test_sentries_can_close_in_any_order():
    usual = signal.getsignal(signal.SIGVTALRM)
    with contextlib.ExitStack() as earlier:
        earlier.enter_context(call_timeout("First", 0.2))
        with call_timeout("Second", 0.2) as second, pytest.raises(RunError, match="Second has not answered"):
            earlier.close()
            second(time.sleep)(600)
    assert signal.getsignal(signal.SIGVTALRM) == usual


@pytest.mark.parametrize("instead", [None, ValueError])
def test_a_signal_that_is_swallowed_or_disguised_still_stops_the_run(instead):
    interrupts = Interrupts()
    with pytest.raises(SystemExit, match="143"), interrupts.held(), interrupts.allowed():
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException:
            if instead is not None:
                raise instead from None
