import math
import sys

import pytest

from bittrue import BittrueError
from bittrue.base.registry import Registry


@pytest.fixture
def tools():
    return Registry("tools", "tool", {"square_root": "math:sqrt", "floor": math.floor})


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package with these entry points on the path."""

    def call(*points):
        (tmp_path / "toolbox.py").write_text("def double(x): return 2 * x")
        (info := tmp_path / "toolbox-1.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toolbox\nVersion: 1")
        (info / "entry_points.txt").write_text("\n".join(["[bittrue.tools]", *points]))
        monkeypatch.syspath_prepend(tmp_path)

    yield call
    sys.modules.pop("toolbox", None)


def test_names_are_forgiving(tools):
    assert (tools["Square Root"], tools["FLOOR"], tools.choose("square-root")) == (math.sqrt, math.floor, "square_root")


@pytest.mark.parametrize("name", ["flor", "", None, 3])
def test_an_unknown_name_is_refused(name, tools):
    assert tools.find(name) is None
    with pytest.raises(BittrueError, match=r"Unknown tool .* Choose from: square_root, floor\."):
        tools[name]


def test_an_entry_point_is_imported_on_first_use(tools, install):
    install("double = toolbox:double")
    assert (tools.names(), "toolbox" in sys.modules) == (["square_root", "floor", "double"], False)
    assert tools["Double"](4) == 8


def test_a_broken_plug_in_is_named_and_spoils_no_other(tools, install):
    install("triple = toolbox:triple", "double = toolbox:double")
    with pytest.raises(BittrueError, match="tool 'triple' cannot be imported from toolbox:triple"):
        tools["triple"]
    assert tools["double"](1) == 2


def test_a_plug_in_cannot_take_a_name(tools, install):
    install("Floor = toolbox:double")
    with pytest.raises(BittrueError, match="named 'Floor' already"):
        tools.names()
    assert tools["floor"] is math.floor


def test_registering(tools):
    for name in ("ceil", "ceil", "CEIL"):
        tools.register(name, math.ceil)
    assert (tools.names(), tools["CEIL"]) == (["square_root", "floor", "ceil"], math.ceil)
    for name, message in [("Ceil", "already"), ("a+b", "cannot name"), ("", "cannot name")]:
        with pytest.raises(BittrueError, match=message):
            tools.register(name, math.trunc)
