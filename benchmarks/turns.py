"""Two Trainers in one process that take turns every few steps, so that both meet the same noise."""

import threading

from tests.support import toys


class _Side(toys.TrainerCallback):
    def __init__(self, steps, clock):
        self.steps, self.clock, self.start, self.seconds = steps, clock, 0.0, []
        self.mine, self.other = threading.Semaphore(0), None

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step % self.steps == 0:
            self.seconds.append((self.clock() - self.start) / self.steps)
            self.other.mine.release()
            self.mine.acquire()
            self.start = self.clock()

    def train(self, trainer):
        self.mine.acquire()
        try:
            trainer.train()
        finally:
            self.other.mine.release()


def in_turns(build, data, monitored, steps, clock, **options):
    """Seconds a step, as pairs of bare and monitored. `monitored` are a contender's options."""
    sides, threads = (_Side(steps, clock), _Side(steps, clock)), []
    sides[0].other, sides[1].other = sides[1], sides[0]
    for side, chosen in zip(sides, ({"ours": False}, monitored), strict=True):
        trainer = toys.trainer(build(), data, side, *chosen.pop("callbacks", ()), **options | chosen)
        threads.append(threading.Thread(target=side.train, args=(trainer,)))
        threads[-1].start()
    sides[0].mine.release()
    for thread in threads:
        thread.join()
    return list(zip(*(side.seconds for side in sides), strict=True))
