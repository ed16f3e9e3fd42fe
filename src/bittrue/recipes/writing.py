"""A recipe file that gives each layer a recipe by name."""

import glob
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bittrue.errors import BittrueError
from bittrue.recipes.files import VERSION, get_recipe
from bittrue.recipes.recipe import Recipe
from bittrue.textfiles import is_toml_path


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


def check_writable(path: Path, force: bool) -> None:
    if not is_toml_path(str(path)) or path.is_dir():
        raise BittrueError(f"{path} cannot be a recipe; give the name of a file that ends in .toml.")
    if os.path.lexists(path) and not force:
        raise BittrueError(f"{path} exists already; choose another name with -o, or pass --force to replace it.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK | os.X_OK)):
        raise BittrueError(f"Cannot write in {path.parent}; give a path in a folder that exists and is writable.")


def write_recipe(path: Path, text: str, force: bool) -> None:
    """All of it or nothing."""
    check_writable(path, force)
    partial = path.with_name(f".{os.getpid()}.partial.toml")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise BittrueError(f"Cannot write {path}: {error.strerror}. Make room, or choose another path.") from None
    finally:
        partial.unlink(missing_ok=True)
