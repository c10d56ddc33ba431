"""Marks the saving of checkpoints.

Any job's saves are seen where they write, and the analyzer joins those into whole checkpoints. A framework's
own saver also gathers the state and waits for other ranks, also on a rank that writes nothing. Its mark says
that it is a whole checkpoint.
"""

from __future__ import annotations

import io
import os
import sys
import threading
from typing import Any, Callable

from . import evaluation, shim, wrapping
from .wrapping import RAISED, wrap

# By module: the functions that save a whole checkpoint, or wait for one.
_SAVERS = {
    "accelerate.accelerator": ["Accelerator.save_state"],
    "deepspeed.runtime.engine": ["DeepSpeedEngine.save_checkpoint"],
    "lightning.pytorch.trainer.trainer": ["Trainer.save_checkpoint"],
    "megatron.core.dist_checkpointing.serialization": ["save"],
    "megatron.training.checkpointing": ["save_checkpoint"],
    "orbax.checkpoint._src.checkpointers.async_checkpointer": [
        "AsyncCheckpointer.save",
        "AsyncCheckpointer.wait_until_finished",
    ],
    "orbax.checkpoint._src.checkpointers.checkpointer": ["Checkpointer.save"],
    "orbax.checkpoint.checkpoint_manager": [
        "CheckpointManager.save",
        "CheckpointManager.wait_until_finished",
    ],
    "pytorch_lightning.trainer.trainer": ["Trainer.save_checkpoint"],
    "transformers.trainer": ["Trainer._save_checkpoint"],
}

# A quicker wait found no write under way.
_SHORTEST_WAIT_NS = 1_000_000


class _Thread(threading.local):
    saving = False
    # The bytes that a framework's saver has written so far, while one runs.
    written: int | None = None


_thread = _Thread()


def patch_torch(module: Any) -> None:
    def target(obj: object = None, f: object = None, *_args: Any, **_kwargs: Any) -> tuple[object] | None:
        # Pickling a tensor, as a queue or an object collective does, saves its storage.
        return None if sys.modules["torch"].is_storage(obj) else (f,)

    _wrap_save(module, "save", b"torch.save", target)


def patch_safetensors(module: Any) -> None:
    def target(
        _tensors: object = None, filename: object = None, *_args: Any, **_kwargs: Any
    ) -> tuple[object]:
        return (filename,)

    _wrap_save(module, "save_file", b"safetensors.save_file", target)


def patch_distributed(module: Any) -> None:
    for name in ("save", "async_save", "save_state_dict"):
        if hasattr(module, name):
            _wrap_save(module, name, shim.encoded(f"torch.distributed.checkpoint.{name}"), _unknown_target)


def patch_saver(module: Any) -> None:
    for path in _SAVERS[module.__name__]:
        kind, _, name = path.rpartition(".")
        owner = getattr(module, kind, None) if kind else module
        # Where a release has renamed it, its writes are still seen.
        if hasattr(owner, name):
            _wrap_saver(owner, name, shim.encoded(path), _SHORTEST_WAIT_NS if "wait" in name else 0)


def _unknown_target(*_args: Any, **_kwargs: Any) -> tuple[object]:
    return (None,)


def _wrap_save(module: Any, name: str, label: bytes, target: Callable[..., tuple[object] | None]) -> None:
    """`target` takes the call's arguments and gives where it writes, or None if it is no checkpoint."""

    def enter(*args: Any, **kwargs: Any) -> tuple[int, object] | None:
        # Datasets and compilers fill their caches through the same functions.
        if _thread.saving or wrapping.thread.compiling or wrapping.thread.producing:
            return None
        found = target(*args, **kwargs)
        _thread.saving = found is not None
        return found and (shim.now(), found[0])

    def leave(entered: tuple[int, object], result: object) -> None:
        end = shim.now()
        _thread.saving = False
        size = 0 if result is RAISED else _size(entered[1])
        if _thread.written is None:
            shim.span(shim.CHECKPOINT, label, entered[0], end, 0, size)
            evaluation.passes.saved(entered[0])
        else:
            _thread.written += size

    wrap(module, name, enter, leave)


def _wrap_saver(owner: Any, name: str, label: bytes, shortest: int) -> None:
    def enter(*_args: Any, **_kwargs: Any) -> int | None:
        if _thread.written is not None:
            return None
        _thread.written = 0
        return shim.now()

    def leave(start: int, result: object) -> None:
        written, _thread.written = _thread.written or 0, None
        # Orbax's manager is asked in every step, and says whether it saved.
        if result is not False and shim.now() - start >= shortest:
            shim.span(shim.CHECKPOINT, label, start, 0, 1, written)
            evaluation.passes.saved(start)

    wrap(owner, name, enter, leave)


def _size(target: object) -> int:
    try:
        if isinstance(target, (str, os.PathLike)):
            return os.stat(target).st_size
        return target.tell() if isinstance(target, (io.BytesIO, io.BufferedWriter)) else 0
    except (OSError, ValueError):
        return 0
