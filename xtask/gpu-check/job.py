"""Runs one job, as `job.py JOB FOLDER cuda|simulated|cpu`, and writes FOLDER/output.json."""

from __future__ import annotations

import hashlib
import json
import sys
from pathlib import Path

from runner import Json, NotRun, optional


def jax_results(kind: str) -> Json:
    jax, numpy = optional("jax"), optional("jax.numpy")
    if kind == "cuda" and jax.default_backend() != "gpu":
        raise NotRun(f"JAX {jax.__version__} finds no GPU")
    inputs = numpy.sin(numpy.arange(256 * 256, dtype="float32")).reshape(256, 256)
    gradient = jax.grad(lambda weights: numpy.mean(numpy.tanh(inputs @ weights) ** 2))
    step = jax.jit(lambda weights: weights - 0.1 * gradient(weights))
    weights = inputs.T / 16
    for _ in range(5):
        weights = step(weights)
    results = hashlib.sha256(jax.device_get(weights).tobytes()).hexdigest()[:16]
    return {"results": results, "machine": {"jax": jax.__version__}}


def run(name: str, folder: Path, kind: str) -> Json:
    if name == "jax":
        return jax_results(kind)
    # Only now, as PyTorch's copies of the CUDA libraries may not suit JAX.
    import torch_jobs

    return torch_jobs.run(name, folder, kind)


def main(name: str, folder: str, kind: str) -> None:
    try:
        output = run(name, Path(folder), kind)
    except NotRun as reason:
        output = {"unavailable": str(reason)}
    Path(folder, "output.json").write_text(json.dumps(output))


if __name__ == "__main__":
    main(*sys.argv[1:])
