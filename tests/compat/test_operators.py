import threading

import torch

from bittrue.compat import operators
from bittrue.nn.intercept.modes import _is_product


def heard(action):
    names = []
    with operators.reported(_is_product, names.append):
        action()
    return names


def test_products_are_reported_once_and_keep_their_results_and_gradients():
    x, results = torch.randn(3, 3, requires_grad=True), []
    assert heard(lambda: results.append(torch.nn.functional.linear(x.sin(), x, x[0]))) == ["addmm"]
    expected = torch.nn.functional.linear(x.sin(), x, x[0])
    assert torch.equal(results[0], expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (results[0], expected)))


def test_what_no_function_mode_sees():
    x = torch.randn(3, 3)
    with torch._C.DisableTorchFunction(), torch.inference_mode():
        assert heard(lambda: torch.einsum("ij,jk", x, x)) == ["bmm"]


def test_an_operator_that_is_defined_later():
    @torch.library.custom_op("bittrue_tests::own_matmul", mutates_args=())
    def own(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() @ x.numpy())

    operators.watch(_is_product, afresh=True)
    assert heard(lambda: own(torch.ones(2, 2))) == ["own_matmul"]


def test_only_this_thread_and_this_block_are_heard():
    x = torch.randn(3, 3)

    def elsewhere():
        with operators.unreported():
            x @ x
        thread = threading.Thread(target=lambda: x @ x)
        thread.start()
        thread.join()

    assert heard(elsewhere) == []
    names = heard(lambda: x @ x)
    x @ x
    assert names == ["mm"]
