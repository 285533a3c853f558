"""Counts the primes below a million on the executors."""

import math
import socket

from pyspark import SparkContext

LIMIT = 1_000_000


def count(numbers):
    primes = sum(all(number % divisor for divisor in range(2, math.isqrt(number) + 1)) for number in numbers)
    yield socket.gethostname(), primes


with SparkContext() as spark:
    counts = spark.range(2, LIMIT, numSlices=16).mapPartitions(count).reduceByKey(lambda a, b: a + b).collectAsMap()
    print(f"primes below {LIMIT}: {sum(counts.values())}, counted on {len(counts)} executors")
