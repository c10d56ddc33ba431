"""Marks the saving of checkpoints."""

from __future__ import annotations

import io
import os
import sys
import threading
from typing import Any, Callable

from . import loaders, shim, wrapping
from .wrapping import RAISED, wrap


class _Thread(threading.local):
    saving = False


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


def _unknown_target(*_args: Any, **_kwargs: Any) -> tuple[object]:
    return (None,)


def _wrap_save(module: Any, name: str, label: bytes, target: Callable[..., tuple[object] | None]) -> None:
    """`target` takes the call's arguments and gives where it writes, or None if it is no checkpoint."""

    def enter(*args: Any, **kwargs: Any) -> tuple[int, object] | None:
        # Datasets and compilers fill their caches through the same functions.
        if _thread.saving or wrapping.thread.compiling or loaders.is_producing():
            return None
        found = target(*args, **kwargs)
        _thread.saving = found is not None
        return found and (shim.now(), found[0])

    def leave(entered: tuple[int, object], result: object) -> None:
        end = shim.now()
        _thread.saving = False
        shim.span(shim.CHECKPOINT, label, entered[0], end, 0, 0 if result is RAISED else _size(entered[1]))

    wrap(module, name, enter, leave)


def _size(target: object) -> int:
    try:
        if isinstance(target, (str, os.PathLike)):
            return os.stat(target).st_size
        return target.tell() if isinstance(target, (io.BytesIO, io.BufferedWriter)) else 0
    except (OSError, ValueError):
        return 0
