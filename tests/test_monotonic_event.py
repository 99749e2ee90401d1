from maculink.monotonic_event import MonotonicEvent


def test_event_stays_set_until_cleared():
    event = MonotonicEvent()
    event.clear()
    assert not event.wait(0.001)

    event.set()
    event.set()
    assert event.wait(120)
    assert event.wait(0)

    event.clear()
    assert not event.wait(0)
