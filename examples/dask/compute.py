"""Waits for the number of workers given, and sums a million squares, with a share on each worker."""

import sys

from distributed import Client

LAST = 1_000_000


def squares(first: int, step: int) -> int:
    return sum(number * number for number in range(first, LAST + 1, step))


with Client("tcp://dask-scheduler:8786") as client:
    client.wait_for_workers(int(sys.argv[1]))
    workers = list(client.nthreads())
    shares = [client.submit(squares, n + 1, len(workers), workers=[worker]) for n, worker in enumerate(workers)]
    print(f"workers={len(workers)} sum={client.submit(sum, shares).result()}")
