"""Finds evaluation passes without hooking forward calls, which would cost every module of every step.

A pass is known only afterwards, by what happened between two backward passes. It is one of:

- a model went into eval mode, ran without gradients and came back, while no step was under way;
- a loader was started and gone through without gradients, and no backward pass used its batches.

A frozen teacher fits neither: it stays in eval mode, and its batch goes on to a backward pass.
"""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from typing import Any

from . import shim, wrapping
from .wrapping import wrap

_MOST_HELD = 64


class _Pass:
    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.without_gradients = False
        self.fetches = 0
        self.last_fetch = start


class _Passes:
    def __init__(self) -> None:
        self.any_model_evaluates = False
        self.has_stepped = False
        self.step_under_way = False
        # Passes from before the first step: a job that never steps is not evaluating between steps.
        self.held: list[tuple[int, int]] = []
        self.model: weakref.ref[Any] | None = None
        self.model_pass: _Pass | None = None
        self.model_switched_mid_step = False
        # By iterator, for those started since the last backward pass.
        self.loader_passes: dict[int, _Pass] = {}
        self.last_iterator = 0

    def mode_set(self, module: Any, mode: object = True, *_args: Any, **_kwargs: Any) -> None:
        if mode:
            if self.model is not None and self.model() is module:
                self._note_gradients()
                self._end_model_pass()
        elif not wrapping.thread.compiling:
            self.any_model_evaluates = True
            self._notice_silent_return()
            if self.model is None and getattr(module, "training", False):
                self.model, self.model_pass = weakref.ref(module), _Pass(shim.now())
                self.model_switched_mid_step = self.step_under_way

    def leaving_grad_mode(self, *_args: Any, **_kwargs: Any) -> None:
        if (self.model_pass or self.loader_passes) and not wrapping.thread.compiling:
            self._notice_silent_return()
            self._note_gradients()

    def loader_started(self, iterator: int, start: int) -> None:
        self._notice_silent_return()
        if len(self.loader_passes) >= _MOST_HELD:
            del self.loader_passes[next(iter(self.loader_passes))]
        self._end_loader_pass(iterator)
        self.loader_passes[iterator] = _Pass(start)

    def fetched(self, iterator: int, end: int, exhausted: bool) -> None:
        self._notice_silent_return()
        self.last_iterator = iterator
        self.step_under_way |= not exhausted
        loader_pass = self.loader_passes.get(iterator)
        if loader_pass is None:
            return
        loader_pass.fetches += 1
        loader_pass.end = loader_pass.last_fetch = end
        self._note_gradients()
        if exhausted:
            self._end_loader_pass(iterator)

    def training(self) -> None:
        """A backward pass begins."""
        self.step_under_way = True
        if self.model_pass or self.loader_passes:
            self._notice_silent_return()
            self.model = self.model_pass = None
            self.loader_passes.pop(self.last_iterator, None)
            for iterator in list(self.loader_passes):
                self._end_loader_pass(iterator)

    def stepped(self) -> None:
        self.training()
        self.has_stepped, self.step_under_way = True, False
        while self.held:
            self._mark(*self.held.pop(0))

    def finish(self) -> None:
        """A last pass need not put its model back."""
        self._end_model_pass()
        for iterator in list(self.loader_passes):
            self._end_loader_pass(iterator)

    def _note_gradients(self) -> None:
        if sys.modules["torch"].is_grad_enabled():
            return
        for current in (self.model_pass, self.loader_passes.get(self.last_iterator)):
            if current is not None:
                current.without_gradients, current.end = True, shim.now()

    def _notice_silent_return(self) -> None:
        """Lightning restores a model's mode by assignment."""
        if self.model is not None and getattr(self.model(), "training", True):
            self._end_model_pass()

    def _end_model_pass(self) -> None:
        current, self.model, self.model_pass = self.model_pass, None, None
        if current is None or not current.without_gradients:
            return
        own = [key for key, each in self.loader_passes.items() if each.last_fetch >= current.start]
        if not self.model_switched_mid_step or any(self.loader_passes[key].fetches > 1 for key in own):
            parts = [current, *map(self.loader_passes.pop, own)]
            self._mark(min(part.start for part in parts), max(part.end for part in parts))
            self.step_under_way = self.model_switched_mid_step

    def _end_loader_pass(self, iterator: int) -> None:
        current = self.loader_passes.pop(iterator, None)
        if current is None or not (current.without_gradients and current.fetches > 1):
            return
        if self.model_pass is not None and self.model_pass.start <= current.last_fetch:
            current.start = min(current.start, self.model_pass.start)
            self.model = self.model_pass = None
        if self.any_model_evaluates:
            self._mark(current.start, current.end)
            self.step_under_way = False

    def _mark(self, start: int, end: int) -> None:
        if self.has_stepped:
            shim.span(shim.EVAL, b"eval", start, end, 0, 0)
        elif len(self.held) < _MOST_HELD:
            self.held.append((start, end))


passes = _Passes()


def patch_module(module: Any) -> None:
    wrap(module.Module, "train", passes.mode_set)
    atexit.register(_finish)
    # A worker inherits its parent's passes.
    os.register_at_fork(after_in_child=passes.__init__)  # type: ignore[misc]


def patch_grad_mode(module: Any) -> None:
    for mode in (module.no_grad, module.inference_mode, module.set_grad_enabled):
        wrap(mode, "__exit__", passes.leaving_grad_mode)


def _finish() -> None:
    try:
        passes.finish()
    except Exception as error:
        wrapping.report("the last evaluation", error)
