"""The fitted constants against the measurements that were held out of the fit."""

import importlib

import numpy as np
import pytest

from bittrue import cost
from bittrue.cost.estimate import TIMED, fitted_table
from tests.support.places import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("fit_cost")


@pytest.mark.parametrize(
    ("model", "label", "median", "mean"),
    [
        ("gemm", "gemm", 8, 14),
        ("attention", "attention", 12, 20),
        ("collective", "collective", 12, 20),
        ("serving", "serving, output token", 15, 22),
    ],
)
def test_validation_error(shared, script, model, label, median, mean):
    groups = list(script.GROUPS[model](shared / "measured"))
    errors = script.errors(groups, fitted_table()[model])[label, "validation"]
    assert len(errors) > 100
    assert np.median(errors) < median
    assert np.mean(errors) < mean


@pytest.mark.parametrize(
    ("model", "table"),
    [("gemm", "gemm"), ("attention", "attention"), ("collective", "collectives"), ("serving", "serving_latency")],
)
def test_the_timed_range_is_that_of_the_measurements(shared, script, model, table):
    rows = script.kernels.read(shared / "measured" / f"{table}.csv")
    assert {name: max(int(row[name.replace("nbytes", "bytes")]) for row in rows) for name in TIMED[model]} == TIMED[
        model
    ]


def test_the_fit_never_sees_a_held_out_row(shared, script):
    group = next(script.GROUPS["collective"](shared / "measured"))
    constants = script.fit([group])
    group.columns["seconds"][group.held_out] *= 10
    assert group.held_out.any()
    assert script.fit([group]) == constants
    group.columns["seconds"][~group.held_out] *= 2
    assert script.fit([group])["launch_us"] == pytest.approx(2 * constants["launch_us"], rel=0.1)


def test_the_public_function_is_the_formula_that_was_fitted(shared, script):
    for group in script.GROUPS["gemm"](shared / "measured"):
        m, n, k, seconds = (column[7] for column in group.columns.values())
        found = cost.gemm(int(m), int(n), int(k), gpu=group.chip.name, recipe=group.kernels[0])
        ratio = group.ratios(fitted_table()["gemm"][group.chip.name][group.kernels[0]], [7])
        assert (found.seconds / seconds, found.basis) == (pytest.approx(ratio[0]), "fitted")
