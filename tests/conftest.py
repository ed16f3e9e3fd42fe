import os
from pathlib import Path

import pytest

from bittrue.kernels.target import targets

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads would starve the other test processes
SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture
def shared():
    if not (SHARED / "captures").is_dir():
        pytest.skip("needs the hardware captures in ../shared, which are other people's data and are not shipped")
    return SHARED


@pytest.fixture(params=list(targets()))
def target(request, monkeypatch):
    """Each vector width that this machine can run."""
    monkeypatch.setenv("BITTRUE_CPU", request.param)


@pytest.fixture(autouse=True, scope="session")
def _fresh_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BITTRUE_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield
