"""Runs tasks in worker processes, which are replaced when they crash, hang or have done their share."""

import math
import multiprocessing
import time
from multiprocessing.connection import wait

SHARE = 400
"""The tasks that one process does. JAX's caches grow, and a process may have only so many memory maps."""


def _serve(work, connection):
    for task in iter(connection.recv, None):
        connection.send(...)  # the clock starts once the imports are done
        for result in work(task):
            connection.send(result)
        connection.send(None)


class _Worker:
    def __init__(self, work):
        context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(work, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.done = 0

    def give(self, task):
        self.task, self.results, self.heard = task, [], math.inf
        self.connection.send(task)

    def ending(self, patience):
        """How the task ended: "done", "crashed" or "hung". None if it has yet to."""
        try:
            while self.connection.poll():
                if (result := self.connection.recv()) is None:
                    self.done += 1
                    return "done"
                self.results += [] if result is ... else [result]
                self.heard = time.monotonic()
        except EOFError, ConnectionError:
            return "crashed"
        return "hung" if time.monotonic() - self.heard > patience else None

    def stop(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


def in_workers(work, tasks, count, patience):
    """Yields each task with what `work(task)` yielded for it, and how it ended. `patience` is in seconds a result."""
    tasks, busy = iter(tasks), []

    def employ(worker=None):
        if (task := next(tasks, None)) is not None:
            busy.append(worker := worker or _Worker(work))
            worker.give(task)
        elif worker:
            worker.stop()

    try:
        for _ in range(count):
            employ()
        while busy:
            wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                if ending := worker.ending(patience):
                    yield worker.task, worker.results, ending
                    busy.remove(worker)
                    employ(worker if ending == "done" and worker.done < SHARE else worker.stop())
    finally:
        for worker in busy:
            worker.stop()
