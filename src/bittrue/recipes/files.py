"""Recipes by name, or from a TOML file. docs/recipes.md describes the format."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from bittrue import names
from bittrue.errors import BittrueError, check_count
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.formats.schemes import Encoding, get_encoding, get_scheme
from bittrue.recipes.recipe import OPS, RECIPES, Recipe, Rule
from bittrue.textfiles import is_toml_path, known_keys, located, read_toml

VERSION = 1
_WIDE = (el.BF16, el.FP16, el.TF32, el.FP32)


def get_recipe(recipe: Recipe | Path | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if is_toml_path(recipe):
        return _load(Path(recipe))
    if (found := names.find(recipe, RECIPES)) is None:
        raise names.unknown("recipe", recipe, RECIPES, ", or a .toml file")
    return found


def wide_format(dtype: object) -> Format:
    fmt = el.find_format(dtype if isinstance(dtype, Format) else str(dtype).removeprefix("torch."))
    if fmt is None or fmt not in _WIDE:
        raise names.unknown("dtype", dtype, (fmt.name for fmt in _WIDE))
    return fmt


def _load(path: Path) -> Recipe:
    with read_toml(path, VERSION) as table:
        top = known_keys(table, ("dtype", "rules"))
        if not isinstance(top.get("rules"), list) or not top["rules"]:
            raise BittrueError("it has no rules; add a [[rules]] table.")
        rules = []
        for number, entry in enumerate(top["rules"], 1):
            with located(f"rule {number}"):
                rules.append(_rule(entry))
        return Recipe(path.stem, tuple(rules), wide_format(top["dtype"]) if "dtype" in top else None)


def _rule(entry: object) -> Rule:
    given = known_keys(entry, ("recipe", *(field.name for field in fields(Rule))))
    base = RECIPES[names.choose("recipe", given.pop("recipe"), RECIPES)].rules[0] if "recipe" in given else Rule()
    for key in given.keys() & {"match", "instruction"}:
        if not isinstance(given[key], str) or not given[key]:
            raise BittrueError(f"{key}={given[key]!r} is not allowed; give a name in quotes.")
    for key in given.keys() & {"weights", "activations"}:
        given[key] = _encoding(given[key])
    if "ops" in given:
        ops = given["ops"] if isinstance(given["ops"], list) else [given["ops"]]
        given["ops"] = tuple(names.choose("op", op, OPS) for op in ops)
    if "rounding" in given:
        given["rounding"] = names.choose("rounding", given["rounding"], el.ROUNDINGS[:-1])
    if "accumulate" in given:
        given["accumulate"] = el.get_format(given["accumulate"])
    check_count("promote_every", given.get("promote_every", 0), 0)
    return replace(base, **given)


def _encoding(entry: Any) -> Encoding | None:
    if not isinstance(entry, dict):
        return None if names.find(entry, {"wide": True}) else get_encoding(entry, integers_scaled=True)
    changes = known_keys(entry, ("scheme", "block", "scale_rule"))
    return get_scheme(changes.pop("scheme", None)).varied(**changes)
