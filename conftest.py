"""What the tests and the examples in docstrings share."""

import os

import numpy as np
import pytest
import torch

import bittrue as bt

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads would starve the other test processes
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this once, when anything first imports it


@pytest.fixture(autouse=True, scope="session")
def _fresh_cache(tmp_path_factory):
    """For kernels and results."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BITTRUE_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True)
def _examples(request, doctest_namespace):
    """An example may use bt, np and torch, and runs in an empty folder."""
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(bt=bt, np=np, torch=torch)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
