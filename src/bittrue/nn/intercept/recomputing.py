"""Gradient checkpointing runs a function again during the backward pass, outside the module that called it.

torch restores autocast for that, but no mode. So while a block is open, its two ways into a checkpoint are wrapped.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch.utils import checkpoint

Binder = Callable[[Callable[..., Any]], Callable[..., Any]]  # makes a function run where it is now called
_binders: list[Binder] = []
_lock, _patches = threading.Lock(), ExitStack()


@contextmanager
def binding_checkpoints(bind: Binder) -> Iterator[None]:
    with _lock:
        if not _binders:
            for home, name in (
                (checkpoint, "_checkpoint_without_reentrant_generator"),
                (checkpoint.CheckpointFunction, "apply"),
            ):
                _patches.enter_context(patch.object(home, name, partial(_bound, getattr(home, name))))
        _binders.append(bind)
    try:
        yield
    finally:
        with _lock:
            _binders.remove(bind)
            if not _binders:
                _patches.close()


def _bound(entry: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for bind in list(_binders):
        function = bind(function)
    return entry(function, *args, **kwargs)
