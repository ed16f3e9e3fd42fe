"""Catching a model's matrix products as it runs, and noticing any that get away."""

import inspect
import operator
import re
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from bittrue.base.errors import BittrueError
from bittrue.nn.intercept.lowering import LOWERINGS, attention, grouped_mm
from bittrue.nn.intercept.recomputing import binding_checkpoints
from bittrue.nn.ops.scaled_mm import SCALED
from bittrue.nn.products import Call, Products

_COPIES = {
    getattr(Tensor, name) for name in ("__getitem__", "to", "type_as", "float", "half", "bfloat16", "contiguous")
}
_PRODUCT = re.compile(
    r"(?<![a-z])((add|badd|add_?b|hsp)?b?mm|(add)?mv|v?dot|matmul|(bi|tri)?linear|einsum|tensordot|inner|conv|convolution"
    r"|attention|rnn|lstm|gru|transformer|cdist|euclidean)(?![a-z])"
)
# It does its own projections and attention behind one call, which a mode would see as a whole. This copy of the
# function does not offer itself to the mode, so the mode sees what is inside.
_OPAQUE = F.multi_head_attention_forward
_OPENED = types.FunctionType(
    _OPAQUE.__code__, _OPAQUE.__globals__ | {"has_torch_function": lambda _: False}, None, _OPAQUE.__defaults__
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[str] = []  # whose forward is running, outermost first
        self.mixed = False


class Interceptor:
    def __init__(self, products: Products) -> None:
        self.products, self.anatomy, self.thread = products, products.anatomy, _Thread()
        self.on = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Give each module a forward that says its name, and take it away again."""
        modules = self.anatomy.modules
        if any(isinstance(vars(module).get("forward"), _Forward) for module in modules.values()):
            raise BittrueError("This model is being emulated already; end that block first.")
        with ExitStack() as undo:
            for name, module in modules.items():
                if hasattr(module, "forward"):  # A scripted container has none.
                    own, ours = vars(module), _Forward(self, name, module.forward)
                    undo.callback(_restore, own, ours, own.get("forward"))
                    own["forward"] = ours
            undo.enter_context(binding_checkpoints(self._bound))
            self.on = True
            undo.callback(setattr, self, "on", False)
            yield

    def _bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _Forward(self, self.thread.modules[-1], function) if self.thread.modules else function

    def inside(self, name: str, forward: Callable[[], Any]) -> Any:
        """Run one module's forward. The outermost turns the modes on, for its own thread."""
        if not self.on:
            return forward()
        modules = self.thread.modules
        modules.append(name)
        self.products.cache.enter(name)
        try:
            if len(modules) > 1:
                return forward()
            self._begin()
            with _Lowering(self), _Audit(self) if self.products.audited else nullcontext():
                return forward()
        finally:
            modules.pop()

    def _begin(self) -> None:
        self.products.run.training.forward_begins()
        if self.anatomy.index():
            self.products.forget_weights()
        narrow = (p.element_size() == 2 and p.is_floating_point() for p in self.anatomy.model.parameters())
        self.thread.mixed = any(map(torch.is_autocast_enabled, ("cpu", "cuda"))) or any(narrow)

    def lowered(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """The result of a torch function in LOWERINGS. Raises NotImplementedError for a form that it does not cover."""
        lowering, options = LOWERINGS[func], {key: value for key, value in kwargs.items() if key != "out_dtype"}
        given = (x for each in (*args, *options.values()) for x in (each if isinstance(each, list | tuple) else [each]))
        tensors = [x for x in given if isinstance(x, Tensor)]
        floats = [x for x in tensors if x.is_floating_point()]
        odd = any(x.is_complex() or x.layout != torch.strided or x.is_nested for x in tensors)
        if odd or not floats or not _accepts(lowering, len(args), tuple(options)):
            raise NotImplementedError
        dtype, device = floats[0].dtype, floats[0].device.type
        if torch.is_autocast_enabled(device) and dtype != torch.float64:  # autocast acts only after a mode has looked
            dtype = torch.get_autocast_dtype(device)
        engine = self.products.attention if lowering is attention else self.products.gemm
        y = lowering(partial(engine, Call(self.thread.modules[-1], dtype, self.thread.mixed)), *args, **options)
        y = y.to(kwargs.get("out_dtype") or (floats[0].dtype if lowering is grouped_mm else dtype))
        if func.__name__.endswith("_") and not func.__name__.endswith("__"):
            return args[0].copy_(y)  # type: ignore[no-any-return]
        return y


@cache
def _accepts(lowering: Callable[..., Tensor], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(lowering).bind(None, *range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _restore(own: dict[str, Any], ours: object, before: object) -> None:
    """If a library such as Accelerate has wrapped ours since, its wrapper stays, and ours lies idle within."""
    if own.get("forward") is ours:
        own.pop("forward")
        own.update({"forward": before} if before else {})


class _Forward:
    def __init__(self, interceptor: Interceptor, name: str, forward: Callable[..., Any]) -> None:
        self.interceptor, self.name, self.__wrapped__ = interceptor, name, forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.interceptor.inside(self.name, partial(self.__wrapped__, *args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        if name in ("__deepcopy__", "__func__"):  # either would lead around this wrapper
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A module that is copied or pickled gets its own plain forward, and not one tied to the original."""
        return operator.getitem, ([self.__wrapped__], 0)


class _Lowering(TorchFunctionMode):
    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()
        self.interceptor = interceptor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        interceptor, kwargs = self.interceptor, kwargs or {}
        if func is _OPAQUE:
            with self:
                return _OPENED(*args, **kwargs)
        if func in LOWERINGS or func in SCALED:
            try:
                options = {key: value for key, value in kwargs.items() if key != "out"}
                with torch._C._DisableTorchDispatch():  # The audit is not for the emulator's own operations.
                    if func in SCALED:
                        y = SCALED[func](interceptor.products, *args, **options)
                    else:
                        y = interceptor.lowered(func, args, options)
                return y if kwargs.get("out") is None else kwargs["out"].resize_(y.shape).copy_(y)
            except NotImplementedError:
                pass  # It runs natively, and the audit reports it.
        result = func(*args, **kwargs)
        if func in _COPIES and args[0].ndim > 1:
            interceptor.anatomy.note_copy(args[0], result)
        return result


class _Audit(TorchDispatchMode):
    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.thread, self.escaped = interceptor.thread, interceptor.products.run.escaped

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_product(func):
            self.escaped[f"{self.thread.modules[-1] or 'model'}: {func.overloadpacket.__name__}"] += 1
        with torch._C.DisableTorchFunction():
            return func(*args, **(kwargs or {}))


@cache
def _is_product(func: Any) -> bool:
    name = re.sub(r"\dd", "", func.overloadpacket.__name__)
    return bool(_PRODUCT.search(name)) and not re.search("upsample|reorder|flatten", name)
