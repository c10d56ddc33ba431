"""JAX traces a function once for each shape. Prints an instant inside each tracing."""

import json
import time

import jax
import numpy

traced = []


@jax.jit
def double(values):
    traced.append(time.monotonic_ns())
    return values * 2


for length in (1, 1, 2, 2, 1):
    double(numpy.ones(length))
print(json.dumps(traced))
