"""Marks the backward passes of Megatron's pipeline stages, which call autograd's engine directly."""

from __future__ import annotations

from typing import Any

from . import steps
from .wrapping import wrap


def patch_schedules(module: Any) -> None:
    wrap(module, "custom_backward", _enter, steps._leave_backward)


def patch_nodes(module: Any) -> None:
    if hasattr(getattr(module, "ScheduleNode", None), "default_backward_func"):
        wrap(module.ScheduleNode, "default_backward_func", _enter, steps._leave_backward)


def _enter(*_args: Any, **_kwargs: Any) -> Any:
    return steps._enter_backward()
