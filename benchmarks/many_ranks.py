"""What hundreds of ranks ask of the store. Each is played by a thread with a connection of its own to a real store."""

import argparse
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
from measuring import print_machine, print_table

from lightning_inputgrad._distributed.failures.rank_sync import RankSync
from lightning_inputgrad._distributed.failures.store import Store

# As many as a validation with a checkpoint has.
MEETINGS = 7
PAUSE_SECONDS = 15


def serve(pipe: Connection) -> None:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    while pipe.recv():
        pipe.send(time.process_time())


def measure(ranks: int, port: int, pipe: Connection) -> list[str]:
    def server_seconds() -> float:
        pipe.send(True)
        return pipe.recv()

    def validate(rank: RankSync, late_by: float = 0, count: int = MEETINGS) -> None:
        time.sleep(late_by if rank.rank == 1 else 0)
        for number in range(count):
            rank.meet(f"meeting {number}")

    client, prefix = dist.TCPStore("127.0.0.1", port), f"{ranks} ranks"
    Store.create_keys(client, prefix, ranks)
    job = [RankSync(Store(client, prefix, rank, ranks), 600, torch.device("cpu")) for rank in range(ranks)]
    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(validate, job))
        start = server_seconds()
        list(pool.map(validate, job))
        validation, began = server_seconds() - start, time.perf_counter()
        list(pool.map(lambda rank: validate(rank, PAUSE_SECONDS, 1), job))
        share = (server_seconds() - start - validation) / (time.perf_counter() - began)
        list(pool.map(RankSync.close, job))
    return [str(ranks), f"{validation:.2f} s", f"{share:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[32, 128, 512])
    pipe, other_end = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(other_end,), daemon=True)
    server.start()
    port = pipe.recv()
    print_machine()
    rows = [measure(ranks, port, pipe) for ranks in parser.parse_known_args()[0].ranks]
    print_table(["Ranks", "The store's CPU time for a validation", "Its share of a core while a rank is late"], rows)
    pipe.send(False)


if __name__ == "__main__":
    main()
