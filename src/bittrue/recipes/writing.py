"""A recipe file that gives each layer a recipe by name."""

import glob
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from bittrue.recipes.files import VERSION, get_recipe
from bittrue.recipes.recipe import Recipe


def recipe_text(layers: Mapping[str, Sequence[str]], comments: Iterable[str] = ()) -> str:
    """`layers` has the modules of each recipe. The recipe with the most comes last, and takes all that are left."""
    *listed, rest = _in_order(layers)
    lines = [*(f"# {_quoted(comment)[1:-1]}" for comment in comments), f"version = {VERSION}"]
    for name in listed:
        matches = (f"    {_quoted(glob.escape(module))}," for module in layers[name])
        lines += ["", "[[rules]]", f"recipe = {_quoted(name)}", "match = [", *matches, "]"]
    lines += ["", f"[[rules]]  # every {'other ' * bool(listed)}linear layer", f"recipe = {_quoted(rest)}", ""]
    return "\n".join(lines)


def mixed_recipe(name: str, layers: Mapping[str, Sequence[str]]) -> Recipe:
    """The recipe that `recipe_text` describes."""
    *listed, rest = _in_order(layers)
    rules = [
        replace(get_recipe(each).rules[0], match=glob.escape(module)) for each in listed for module in layers[each]
    ]
    return Recipe(name, (*rules, get_recipe(rest).rules[0]))


def _in_order(layers: Mapping[str, Sequence[str]]) -> list[str]:
    return sorted(layers, key=lambda name: len(layers[name]))


def _quoted(text: str) -> str:
    """JSON's strings are TOML's, but for one control character."""
    return json.dumps(text.encode("utf-8", "replace").decode(), ensure_ascii=False).replace("\x7f", "\\u007f")
