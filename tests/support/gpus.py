"""Ranks with one GPU each: simulated ones under ``pytest --simulate-gpu``, and otherwise real cards."""

from tests.support import ranks, simulated_gpu

is_simulated = False


def simulate():
    """For good, in this process and in the ranks that it starts."""
    global is_simulated
    is_simulated = True
    simulated_gpu.install()


def _on_its_gpu(rank, simulated, function, *args):
    if simulated:
        simulate()
    result = function(rank, *args)
    assert simulated_gpu.touched <= {rank}, f"Rank {rank} has a context on the GPUs {simulated_gpu.touched}"
    return result


def on_gpus(function, count, *args, **options):
    """``function(rank, *args)`` on each rank, which may touch only its own GPU and must return no tensor on it."""
    return ranks.on_ranks(_on_its_gpu, count, is_simulated, function, *args, **options)


def attempt_on_gpus(function, count, *args, **options):
    return ranks.attempt(_on_its_gpu, count, is_simulated, function, *args, **options)


def gpu_trainer(*callbacks, **options):
    return ranks.ddp_trainer(*callbacks, accelerator="cuda", **options)
