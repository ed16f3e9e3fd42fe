"""What bittrue needs of torch that torch does not promise to keep."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _pytree, checkpoint

F = TypeVar("F", bound=Callable[..., Any])
Binder = Callable[[Callable[..., Any]], Callable[..., Any]]  # makes a function run where it is now called
_CHECKPOINTS = (checkpoint, "_checkpoint_without_reentrant_generator"), (checkpoint.CheckpointFunction, "apply")
_HOOKS = ("forward_pre", "forward", "state_dict_pre", "load_state_dict_pre", "load_state_dict_post")
_FSDP_ATTRIBUTES = ("__composable", "_fsdp", "_is_fsdp")
_binders: list[Binder] = []
_lock, _undo = threading.Lock(), ExitStack()


def no_function_modes() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


def no_dispatch_modes() -> AbstractContextManager[None]:
    return torch._C._DisableTorchDispatch()


def is_on(mode: TorchFunctionMode) -> bool:
    """In this thread. A mode is off while it handles a call, and so throughout a backward pass."""
    return mode in _get_current_function_mode_stack()


def is_transforming() -> bool:
    """Within torch.vmap, torch.func or forward-mode differentiation."""
    return torch._C._functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0


def version(tensor: Tensor) -> int:
    """It goes up with each edit in place, but not through `.data`. An inference tensor has none."""
    return 0 if tensor.is_inference() else tensor._version


def is_copy(result: Tensor, source: Tensor) -> bool:
    """Neither the tensor itself nor a view. Under `inference_mode` a view passes for a copy."""
    return result is not source and not result._is_view()


def openmp_parallel() -> Any:
    """`GOMP_parallel`, of the OpenMP whose threads torch runs on. None if this build has no such thing."""
    try:
        return ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None


def onednn_matmul(x: Tensor, y: Tensor) -> Tensor:
    """Of two float32 matrices: by oneDNN if it is there and enabled, and else as torch chooses."""
    if not (torch.backends.mkldnn.enabled and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return torch.matmul(x, y)
    return torch.ops.mkldnn._linear_pointwise(x, y.T, None, "none", [], "")  # type: ignore[no-any-return]


def leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def own_parameters(module: Module) -> Mapping[str, Tensor | None]:
    """Many times quicker than `named_parameters`."""
    return module._parameters


def convert(model: Module, change: Callable[[Tensor], Tensor]) -> None:
    """Of each parameter and buffer, as `Module.to` does."""
    model._apply(change)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def after_backward(action: Callable[[], None]) -> None:
    """When the backward pass that is running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def parallel_group() -> Any:
    """The process group of the DistributedDataParallel whose forward is running, if any is."""
    active = DistributedDataParallel._get_active_ddp_module()
    return active and active.process_group


def prefixed_store(prefix: str, store: Any) -> Any:
    return torch._C._distributed_c10d.PrefixStore(prefix, store)


def is_sharded(tensor: object) -> bool:
    """A DTensor, known without the slow import of its module."""
    return type(tensor).__name__ == "DTensor"


def gathered(tensor: Tensor) -> Tensor:
    """Every rank must ask."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def is_fully_sharded(module: Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def sharding_group(modules: list[Module]) -> Any:
    """The ranks that FSDP2 has sharded these modules over, if it has. One that encloses them is taken to span all."""
    for state in (module._get_fsdp_state() for module in modules if is_fully_sharded(module)):  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        if mesh := groups[0] and groups[0].mesh_info.mesh:
            return mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD
    return dist.group.WORLD if "_is_fsdp_managed_module" in vars(modules[0]) else None


def unsharded_parts(model: Module) -> dict[Module, tuple[Module, dict[str, Any]]]:
    """FSDP2 refuses to copy a module. For each that it holds: an empty, plain one, and the attributes to copy."""
    found: dict[Module, tuple[Module, dict[str, Any]]] = {}
    for module in model.modules():
        if is_fully_sharded(module):
            module.reshard()  # type: ignore[operator]
        elif "_is_fsdp_managed_module" not in vars(module):
            continue
        own = {key: each for key, each in vars(module).items() if not key.startswith(_FSDP_ATTRIBUTES)}
        for key in (f"_{kind}_hooks" for kind in _HOOKS):
            own[key] = type(own[key])((number, hook) for number, hook in own[key].items() if not _is_fsdp_hook(hook))
        found[module] = object.__new__(type(module).__bases__[-1] if is_fully_sharded(module) else type(module)), own
    return found


def _is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith("torch.distributed")


def untraced(function: F) -> F:
    """torch.compile calls it as it is. Unlike `torch.compiler.disable`, this imports the compiler only when called."""
    return torch._disable_dynamo(function)  # type: ignore[return-value,attr-defined]


@contextmanager
def eager(bind: Binder) -> Iterator[None]:
    """Compiled code runs as it was written, and `bind` wraps each function that is given to gradient checkpointing.

    That function runs again during the backward pass, outside the module that called it. torch restores autocast for
    that, but no mode. Both settings are the process's, so they last until the last such block has ended.
    """
    with _lock:
        if not _binders:
            _undo.enter_context(torch.compiler.set_stance("force_eager"))
            for home, name in _CHECKPOINTS:
                own = vars(home).get(name)
                _undo.callback(partial(setattr, home, name, own) if own else partial(delattr, home, name))
                setattr(home, name, partial(_bound, getattr(home, name)))
        _binders.append(bind)
    try:
        yield
    finally:
        with _lock:
            _binders.remove(bind)
            if not _binders:
                _undo.close()


def _bound(entry: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for bind in dict.fromkeys(_binders):
        function = bind(function)
    return entry(function, *args, **kwargs)
