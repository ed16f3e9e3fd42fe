"""Each shim does what its callers count on. `make lowest` runs these on the oldest torch too."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from bittrue.compat import torch as compat


class Functions(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


class Operators(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("kind", "off"), [(Functions, compat.no_function_modes), (Operators, compat.no_dispatch_modes)]
)
def test_modes_can_be_turned_off(kind, off):
    x, mode = torch.ones(2), kind()
    with mode:
        x.neg()
        with off():
            x.neg()
    assert mode.calls == 1


def test_a_mode_is_known_to_be_on():
    with Functions() as mode:
        assert compat.is_on(mode)
    assert not compat.is_on(mode)


def test_function_transforms_are_seen():
    seen = [compat.is_transforming()]
    for transform in (torch.vmap, torch.func.grad):
        transform(lambda x: seen.append(compat.is_transforming()) or x.sum())(torch.ones(2))
    with forward_ad.dual_level():
        seen.append(compat.is_transforming())
    assert seen == [False, True, True, True]


def test_versions():
    assert compat.version(torch.ones(2).neg_().neg_()) == 2
    with torch.inference_mode():
        assert compat.version(torch.ones(2).neg_()) == 0


def test_onednn_multiplies():
    x, y = torch.arange(12.0).view(3, 4), torch.arange(20.0).view(4, 5)
    assert torch.equal(compat.onednn_matmul(x, y), x @ y)


def test_a_modules_own_tensors():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
    assert (list(compat.own_parameters(model)), list(compat.own_parameters(model[0]))) == ([], ["weight", "bias"])
    compat.convert(model, torch.zeros_like)
    assert not any(each.any() for each in model.state_dict().values())
    assert compat.leaves({"a": (1, [2])}) == [1, 2]


def test_an_action_runs_when_the_backward_pass_ends():
    events, x = [compat.in_backward()], torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: events.append(compat.in_backward()))
    (y := 2 * x).register_hook(lambda _: compat.after_backward(lambda: events.append("end")))
    y.backward()
    assert events == [False, True, "end"]


def test_a_plain_module_is_neither_parallel_nor_sharded():
    """tests/contracts/test_ownership.py has ones that are."""
    model = nn.Linear(2, 2)
    assert not (compat.parallel_group())
    assert not (compat.sharding_group([model]))
    assert not (compat.unsharded_parts(model))
    assert compat.gathered(model.weight) is model.weight


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_functions_are_bound_within_the_block_alone(reentrant):
    calls, x = [], torch.ones(2, requires_grad=True)

    def bind(function):
        return lambda *given: calls.append(compat.in_backward()) or function(*given)

    with compat.eager(bind), compat.eager(bind):
        checkpoint.checkpoint(torch.sin, x, use_reentrant=reentrant).sum().backward()
    checkpoint.checkpoint(torch.sin, x, use_reentrant=reentrant).sum().backward()
    assert calls == [False] * reentrant + [True]  # The first call is within its module anyway.


def test_the_compiler_is_kept_out():
    graphs = []

    def compiled(function):
        return torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph.forward)

    with compat.eager(lambda function: function):
        compiled(lambda x: x + 1)(torch.ones(1))
    inner = compat.untraced(lambda x: x + 2)
    compiled(lambda x: inner(x))(torch.ones(1))
    assert not graphs
    compiled(lambda x: x + 3)(torch.ones(1))
    assert len(graphs) == 1
