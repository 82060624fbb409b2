"""Real processes on loopback, under a deadline."""

import importlib
import multiprocessing
import os
import pickle
import socket
import time
import traceback
from typing import NamedTuple

import torch

from lightning_inputgrad import InputGradCallback
from lightning_inputgrad._distributed.failures import store
from tests.support.models import PACKAGES, trainer

# Importing torch takes seconds, so ranks are forked from a server that has done it once.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["lightning_inputgrad", "pytest", "torch._dynamo"])


class Raised(NamedTuple):
    kind: str
    message: str
    trace: str


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def hurry():
    """Halve all of the watchdog's waits in this process."""
    store.SHORTEST_TICK_SECONDS = 0.125


def _serve(function, args, environment, folder, pipe):
    os.environ.update(environment)
    os.environ.pop("PL_GLOBAL_SEED", None)  # from whichever test started the server
    os.chdir(folder)
    torch.set_num_threads(1)
    hurry()
    try:
        outcome = function(int(environment["RANK"]), *args)
    except BaseException as error:
        outcome = Raised(type(error).__name__, str(error), traceback.format_exc())
    pipe.send_bytes(pickle.dumps(outcome))
    pipe.recv_bytes()  # a finished rank keeps its sockets open, so that gloo cannot wake a peer that NCCL would not


def attempt(function, world_size, *args, wait_for=None, deadline=90):
    """Run ``function(rank, *args)`` on each rank. Returns what the ranks ``wait_for`` returned or ``Raised``."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": world_size, "NODE_RANK": 0}
    end, pipes, processes = time.monotonic() + deadline, [], []
    try:
        for rank in range(world_size):
            variables = {
                **shared,
                "RANK": rank,
                "LOCAL_RANK": rank,
                "TEST_RANKS": world_size,
                "GLOO_SOCKET_IFNAME": "lo",
            }
            environment = {name: str(value) for name, value in variables.items()}
            ours, theirs = PROCESSES.Pipe()
            process = PROCESSES.Process(target=_serve, args=(function, args, environment, os.getcwd(), theirs))
            process.start()
            theirs.close()
            pipes.append(ours)
            processes.append(process)
        outcomes = []
        for rank in wait_for or range(world_size):
            if not pipes[rank].poll(max(end - time.monotonic(), 0)):
                others = outcomes + [pickle.loads(pipe.recv_bytes()) for pipe in pipes[rank + 1 :] if pipe.poll()]
                raise AssertionError(f"Rank {rank} hangs. The others gave: {others}")
            outcomes.append(pickle.loads(pipes[rank].recv_bytes()))
        return outcomes
    finally:
        for process in processes:
            process.kill()
            process.join()


def on_ranks(function, world_size, *args, **options):
    """Like ``attempt``, and no rank may raise."""
    outcomes = attempt(function, world_size, *args, **options)
    traces = [outcome.trace for outcome in outcomes if isinstance(outcome, Raised)]
    assert not traces, "\n".join(traces)
    return outcomes


def ddp_trainer(*callbacks, package=PACKAGES[0], strategy=None, plugin=None, **options):
    """A Trainer for this rank, by default with the callback on stock DDP.

    ``strategy`` holds options for our strategy, or is any other strategy.
    """
    if strategy is None:
        strategy, callbacks = "ddp", (*callbacks, InputGradCallback(**plugin or {}))
    elif isinstance(strategy, dict):
        ours = importlib.import_module("lightning_inputgrad." + package.removesuffix(".pytorch"))
        strategy = ours.InputGradDDPStrategy(**strategy or {})
    devices = int(os.environ["TEST_RANKS"])  # Lightning deletes WORLD_SIZE after each run
    return trainer(importlib.import_module(package), *callbacks, strategy=strategy, devices=devices, **options)
