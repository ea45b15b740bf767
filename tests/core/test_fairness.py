import threading

import numpy as np

from shoal._core import engine
from tests.core.members import run_members


def test_a_thread_that_never_runs_out_of_work_lets_the_others_in():
    def run(member):
        source, target = np.ones(1 << 22), np.ones(1 << 22)
        copies = [member.start("all_gather", [len(source)], [source, target]) for _ in range(2000)]
        worker = threading.Thread(target=member.wait, args=copies[-1:])
        worker.start()
        while member.engine.counts(member.id)[1] < 20:
            assert member.engine.take_finished()  # sleeps on a condition, as the thread that completes works does
        assert member.engine.receive_message(1, 0.2) is None
        still_running = copies[-1].outcome == engine.PENDING
        member.engine.fail_channel(member.id, engine.CLOSED)
        worker.join()
        return still_running

    assert run_members(1, run) == [True]
