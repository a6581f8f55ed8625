import contextlib
import signal
import sys
import time
import weakref

import pytest

from tfdist.cluster.processes.interrupts import Interrupts


class Garbage:
    pass


@pytest.mark.parametrize(("number", "stop"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_that_lands_in_a_finalizer_still_stops_the_run(number, stop):
    def run():
        weakref.finalize(Garbage(), signal.raise_signal, number)  # Python ignores any exception from this
        for _ in range(300):
            time.sleep(0.01)

    hook = sys.unraisablehook
    with contextlib.closing(Interrupts()), pytest.raises(stop):
        run()
    assert sys.unraisablehook is hook
