"""CPU time that the suite adds to a step of a near-empty model, with the record, Prometheus and OTLP all exporting.

Two Trainers take turns every few steps, so that both meet the same noise. That resolves a few microseconds.
"""

import argparse
import os
import statistics
import tempfile
import threading
import time

import tests.support.quiet  # noqa: F401

# isort: split
from benchmarks.collector import collector_process
from tests.support import toys
from tests.support.servers import free_port

TURN = 25


class Turns(toys.TrainerCallback):
    def __init__(self):
        self.mine, self.seconds, self.other = threading.Semaphore(0), [], None

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step % TURN == 0:
            if state.global_step > TURN:
                self.seconds.append((time.thread_time() - self._start) / TURN)
            self.other.mine.release()
            self.mine.acquire()
            self._start = time.thread_time()


def added(build, steps, **options):
    """The medians of a bare step and of what we add, in microseconds."""
    turns = Turns(), Turns()
    turns[0].other, turns[1].other = turns[1], turns[0]
    settings = {"summary": False, "prometheus_port": free_port(), "stall_after": 600}
    threads = []
    for turn, ours in zip(turns, (False, settings), strict=True):
        model, data = build()
        trainer = toys.trainer(model, data, turn, ours=ours, max_steps=steps + 1, **options)
        threads.append(threading.Thread(target=lambda t=trainer, turn=turn: _train(t, turn)))
        threads[-1].start()
    turns[0].mine.release()
    for thread in threads:
        thread.join()
    bare, ours = (turn.seconds for turn in turns)
    return 1e6 * statistics.median(bare), 1e6 * statistics.median(b - a for a, b in zip(bare, ours, strict=True))


def _train(trainer, turn):
    turn.mine.acquire()
    try:
        trainer.train()
    finally:
        turn.other.mine.release()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    steps = parser.parse_args().steps
    print("| Job | Bare step | Added |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as os.environ["OBSERVATORY_DIR"], collector_process():
        for name, build, options in JOBS:
            bare, ours = added(build, steps, **options)
            print(f"| {name} | {bare:.0f} µs | {ours:.0f} µs |", flush=True)


def toy():
    return toys.Toy(), toys.rows(2000)


JOBS = [("near-empty model", toy, {})]

if __name__ == "__main__":
    main()
