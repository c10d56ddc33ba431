"""Asks Orbax's manager to save in each step, of which it takes every fifth. Prints when it did."""

import json
import os
import time

import jax.numpy as jnp
import orbax.checkpoint as ocp

saves = []
options = ocp.CheckpointManagerOptions(save_interval_steps=5)
with ocp.CheckpointManager(os.path.abspath("saved"), options=options) as manager:
    for step in range(12):
        state = ocp.args.StandardSave({"weights": jnp.full(1000, step)})
        start = time.monotonic_ns()
        if manager.save(step, args=state):
            saves.append([start, time.monotonic_ns()])
print(json.dumps(saves))
