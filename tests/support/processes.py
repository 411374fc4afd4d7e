"""Real processes in a gloo group on loopback. They start once, and then run one function after another."""

import datetime
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anyattn

SECONDS = 120
"""The timeout of a transfer, and of a whole function: ample for a busy machine that has kernels to compile."""

_groups = {}


class Processes:
    def __init__(self, count, seconds=SECONDS):
        self.count, self._seconds, self._workers = count, seconds, []

    def run(self, function, *arguments):
        """Calls a module's function on every rank, and gives the results by rank."""
        if not self._workers:
            self._start()
        results, deadline = {}, time.monotonic() + self._seconds
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
        try:
            for pipe in waiting:
                pipe.send((function, arguments))
            while waiting:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                if not ready:
                    pytest.fail(f"ranks {sorted(waiting.values())} hang")
                rank = waiting.pop(ready[0])
                failure, results[rank] = ready[0].recv()
                if failure:
                    pytest.fail(f"on rank {rank}:\n{failure}", pytrace=False)
        except BaseException:
            # The others may be waiting for that rank, so the next function gets new processes.
            self.stop()
            raise
        return [results[rank] for rank in range(self.count)]

    def stop(self):
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        if self._workers:
            self._folder.cleanup()
        self._workers = []

    def _start(self):
        context, self._folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        store = Path(self._folder.name, "store").as_uri()
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, store, rank, self.count), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))


def groups():
    """The groups that hold this rank, smallest first: the last process alone, the last two, and so on up to all."""
    return [group for count, group in _groups.items() if dist.get_rank() >= dist.get_world_size() - count]


def _serve(pipe, store, rank, count):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count, timeout=timeout)
    # The groups are made of the last processes, so that a rank in a group differs from its rank in the world.
    _groups.update({size: dist.new_group(list(range(count - size, count)), timeout) for size in range(1, count)})
    _groups[count] = None
    while True:
        function, arguments = pipe.recv()
        try:
            with anyattn.settings():
                pipe.send((None, function(*arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
