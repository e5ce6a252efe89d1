"""Real processes on loopback that run one test after another."""

import contextlib
import datetime
import multiprocessing
import os
import socket
import traceback

import torch
import torch.distributed as dist

TIMEOUT = 60
LOOPBACK = socket.if_indextoname(1)


def _serve(rank, size, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    while True:
        function, target, arguments = connection.recv()
        torch.manual_seed(0)
        try:
            with target.activated():
                function(rank, target, *arguments)
            connection.send(None)
        except BaseException:
            connection.send(traceback.format_exc())


class Ranks:
    def __init__(self, size, folders):
        self.size, self.folders = size, folders
        self.processes, self.connections = [], []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        store = self.folders.mktemp("ranks") / "store"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, store, theirs))
            process.start()
            theirs.close()
            self.processes.append(process)
            self.connections.append(ours)

    def run(self, function, target, *arguments, dying=()):
        """Calls function(rank, target, *arguments) on every rank, each with the same seed."""
        if not self.processes:
            self._start()
        with contextlib.ExitStack() as cleanup:
            # After a failure the ranks may be out of step.
            cleanup.callback(self.stop)
            for connection in self.connections:
                connection.send((function, target, arguments))
            for rank, connection in enumerate(self.connections):
                if rank not in dying:
                    assert connection.poll(2 * TIMEOUT), f"rank {rank} hangs"
                    failure = connection.recv()
                    assert failure is None, f"rank {rank}: {failure}"
            if not dying:
                cleanup.pop_all()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []
