"""A JAX loop on the CPU, fed by a slow thread, that compiles again halfway. It writes stopwatch.json."""

import json
import queue
import threading
import time
from pathlib import Path

import jax
import numpy


@jax.jit
def update(weights, batch):
    def loss(weights):
        hidden = batch
        for _ in range(12):
            hidden = jax.numpy.tanh(hidden @ weights)
        return hidden.sum()

    return weights - 0.01 * jax.grad(loss)(weights)


def produce():
    for step in range(30):
        time.sleep(0.08)
        batches.put(numpy.ones((64 if step < 15 else 96, 128), numpy.float32))
        batches.join()


weights, shapes, batches = numpy.ones((128, 128), numpy.float32), set(), queue.Queue()
stopwatch = {"dataloader": 0, "compile": 0}
jax.devices()
threading.Thread(target=produce, daemon=True).start()
for _ in range(30):
    start = time.monotonic_ns()
    batch = batches.get()
    fetched = time.monotonic_ns()
    weights = update(weights, batch).block_until_ready()
    stopwatch["dataloader"] += fetched - start
    if batch.shape not in shapes:
        shapes.add(batch.shape)
        stopwatch["compile"] += time.monotonic_ns() - fetched
    batches.task_done()
Path("stopwatch.json").write_text(json.dumps(stopwatch))
