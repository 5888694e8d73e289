"""Shuffled, paired rounds, with each contender in a process of its own."""

import atexit
import contextlib
import multiprocessing
import os
import random
import statistics


def _serve(connection, prepare, arguments, parents_ends):
    atexit._clear()  # a forked process has its parent's
    for end in parents_ends:  # or it would not see the parent go
        end.close()
    measure = prepare(*arguments)
    with contextlib.suppress(EOFError, ConnectionError):
        connection.send("ready")
        while connection.recv():
            connection.send(measure())
    atexit._run_exitfuncs()
    os._exit(0)


def rounds(prepare, contenders, count, start_method="spawn"):
    """`prepare(*arguments)` returns the function that measures one round. Round 0 only warms up."""
    context, draw, pipes, processes = multiprocessing.get_context(start_method), random.Random(0), {}, []
    for name, arguments in contenders.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(theirs, prepare, arguments, list(pipes.values()))))
        processes[-1].start()
        theirs.close()
    results = {name: [] for name in contenders}
    try:
        for pipe in pipes.values():
            pipe.recv()
        for _ in range(count + 1):
            for name in draw.sample(list(contenders), len(contenders)):
                pipes[name].send(True)
                results[name].append(pipes[name].recv())
    finally:
        for pipe in pipes.values():
            with contextlib.suppress(BrokenPipeError):  # its process has failed, and the others must still end
                pipe.send(False)
        for process in processes:
            process.join()
    return {name: measured[1:] for name, measured in results.items()}


def against_bare(measure, monitored):
    """Both halves of a pair run in one process, since two processes differ in speed by some percent for good."""
    draw = random.Random(0)

    def pair():
        halves = {"bare": lambda: {"ours": False}, "monitored": monitored}
        measured = {name: measure(halves[name]()) for name in draw.sample(list(halves), 2)}
        return measured["bare"], measured["monitored"]

    return pair


def interval(values):
    """The median, with its 95% bootstrap interval."""
    draw = random.Random(0)
    medians = sorted(statistics.median(draw.choices(values, k=len(values))) for _ in range(2000))
    return statistics.median(values), medians[50], medians[-51]


def shown(values, form):
    return "{} ({} to {})".format(*(format(value, form) for value in interval(values)))
