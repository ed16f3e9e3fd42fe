"""What all the commands share: a light start, the version, and how they end."""

import errno
import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import torch

import bittrue as bt
from tests.support.places import ROOT

BUFFERED = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}


def started(line, *more, **streams):
    command = [sys.executable, "-m", "bittrue", *line.split(), *more]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, env=BUFFERED, **streams)


def test_the_version_is_the_projects(run):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert (bt.__version__, run("--version")) == (version, f"bittrue {version}\n")


@pytest.mark.parametrize("line", ["--help", "--version", "gpus", "formats"])
def test_nothing_heavy_is_imported(line):
    command = [sys.executable, "-X", "importtime", "-m", "bittrue", line]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {row.rpartition("|")[2].strip() for row in report.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "torch", "llvmlite", "transformers", "scipy", "plotly", "huggingface_hub"}


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), "Out of memory"),
        (lambda: np.empty(1 << 60, np.uint8), "Out of memory"),
        (raising(torch.OutOfMemoryError("Tried to allocate 2.00 GiB.")), "Out of memory"),
        (raising(RuntimeError("std::bad_alloc")), "Out of memory"),
        (raising(OSError(errno.ENOMEM, "Cannot allocate memory")), "Out of memory"),
        (raising(PermissionError(errno.EACCES, "Permission denied", "a/b")), "a/b: Permission denied"),
        (raising(OSError("Two\nlines.")), "Two lines."),
    ],
)
@pytest.mark.parametrize(
    ("line", "work"),
    [("explain 1", "bittrue.explain"), ("probe", "bittrue.survey"), ("cost gemm 8 8 8", "bittrue.cost.gemm")],
)
def test_a_failure_of_the_machine_is_one_message(failure, words, line, work, run, monkeypatch):
    monkeypatch.setattr(work, lambda *_, **__: failure())
    assert words in run(*line.split(), status=2)


def test_a_fault_in_the_code_keeps_its_traceback(run, monkeypatch):
    monkeypatch.setattr(bt, "explain", lambda *_, **__: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        run("explain", "1")


def test_a_file_too_large_for_memory_is_not_called_damaged(run, monkeypatch, tmp_path):
    np.save(path := tmp_path / "w.npy", np.ones(4))
    monkeypatch.setattr(np, "load", lambda *_, **__: np.empty(1 << 60, np.uint8))
    assert "Out of memory" in run("explain", path, status=2)


@pytest.mark.skipif(os.name != "posix", reason="Windows reports a closed pipe as an invalid argument")
@pytest.mark.parametrize("line", ["cost gemm 8 8 8", "cost gemm 8 8 8 --json", "cost energy --gemm 8 8 8 --json"])
def test_a_closed_pipe_ends_quietly_and_loses_no_page(line, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = started(line, "--html", page := tmp_path / "page.html", stdout=pipe)
    assert (done.returncode, done.stderr) == (1, "")
    assert page.read_text("utf-8").endswith("</html>\n")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("line", ["gpus", "gpus v100 --json", "formats --json"])
def test_output_to_a_full_disk_is_one_message(line):
    with open("/dev/full", "w") as full:
        done = started(line, stdout=full)
    assert (done.returncode, done.stderr.count("\n"), "No space left" in done.stderr) == (2, 1, True)


def test_output_that_goes_nowhere_is_refused(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        assert "closed" in run("gpus", status=2)
