"""Tests wait for events, never for a length of time."""

import time

HANG_SECONDS = 180
"""Only ends a test that would hang. Nothing that works comes near it, however busy the host."""


def wait_until(happened):
    deadline = time.monotonic() + HANG_SECONDS
    while not happened():
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.02)
