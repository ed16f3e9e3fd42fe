"""Recipes by name, or from a TOML file. docs/recipes.md describes the format."""

from dataclasses import fields, replace
from pathlib import Path

from bittrue import names
from bittrue.errors import BittrueError, check_count
from bittrue.formats import elements as el
from bittrue.formats.definitions import Definitions
from bittrue.formats.elements import Format
from bittrue.formats.schemes import CLIPS, Encoding, Scheme, get_encoding, get_scheme
from bittrue.formats.sparsity import GROUPS, get_pattern
from bittrue.recipes.recipe import OPS, RECIPES, Recipe, Rule
from bittrue.textfiles import is_toml_path, known_keys, located, read_toml

VERSION = 1
_WIDE = (el.BF16, el.FP16, el.TF32, el.FP32)


def get_recipe(recipe: Recipe | Path | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if is_toml_path(recipe):
        return _load(Path(recipe))
    return _named(recipe)


def _named(spelt: object) -> Recipe:
    """A built-in recipe, then any options: "nvfp4+four_over_six", "fp8+2:4"."""
    name, *options = spelt.split("+") if isinstance(spelt, str) else [spelt]
    if (found := names.find(name, RECIPES)) is None:
        raise names.unknown("recipe", name, RECIPES, ", or a .toml file")
    for option in (names.choose("recipe option", option, (*GROUPS, *CLIPS[1:])) for option in options):
        rule = found.rules[0]
        if option in GROUPS:
            rule = replace(rule, sparsity=option)
        elif not isinstance(rule.weights, Scheme):
            raise BittrueError(f"{found.name} has no scales, so +{option} has nothing to choose; leave it out.")
        else:  # Only Four over Six is cheap enough for a GPU to apply to activations as they come.
            live = rule.activations if isinstance(rule.activations, Scheme) and option.startswith("four") else None
            activations = live.varied(clip=option) if live else rule.activations
            rule = replace(rule, weights=rule.weights.varied(clip=option), activations=activations)
        found = replace(found, name=f"{found.name}+{option}", rules=(rule,))
    return found


def get_encodings(spelt: str, *, integers_scaled: bool) -> list[Encoding]:
    """A format, a scheme with an option such as "int4+octav", or what a file defines (failing that, its weights')."""
    if is_toml_path(spelt):
        with read_toml(Path(spelt), VERSION) as table:
            top = {names.fold(key): value for key, value in table.items()}
            found = Definitions(top).outermost()
        found = found or [rule.weights for rule in _load(Path(spelt)).rules if rule.weights]
        return list(dict.fromkeys(found))
    name, plus, clip = spelt.partition("+")
    if not plus:
        return [get_encoding(name, integers_scaled=integers_scaled)]
    scheme = get_scheme(name).varied(clip=clip)
    return [replace(scheme, name=f"{scheme}+{scheme.clip}")]


def wide_format(dtype: object) -> Format:
    fmt = el.find_format(dtype if isinstance(dtype, Format) else str(dtype).removeprefix("torch."))
    if fmt is None or fmt not in _WIDE:
        raise names.unknown("dtype", dtype, (fmt.name for fmt in _WIDE))
    return fmt


def _load(path: Path) -> Recipe:
    with read_toml(path, VERSION) as table:
        top = known_keys(table, ("dtype", "formats", "schemes", "rules"))
        if not isinstance(top.get("rules"), list) or not top["rules"]:
            raise BittrueError("it has no rules; add a [[rules]] table.")
        rules, definitions = [], Definitions(top)
        for number, entry in enumerate(top["rules"], 1):
            with located(f"rule {number}"):
                rules.append(_rule(entry, definitions))
        return Recipe(path.stem, tuple(rules), wide_format(top["dtype"]) if "dtype" in top else None)


def _rule(entry: object, definitions: Definitions) -> Rule:
    given = known_keys(entry, ("recipe", *(field.name for field in fields(Rule))))
    base = _named(given.pop("recipe")).rules[0] if "recipe" in given else Rule()
    for key in given.keys() & {"match", "instruction"}:
        if not isinstance(given[key], str) or not given[key]:
            raise BittrueError(f"{key}={given[key]!r} is not allowed; give a name in quotes.")
    for key in given.keys() & {"weights", "activations"}:
        given[key] = None if names.find(given[key], {"wide": True}) else definitions.encoding(given[key])
    if "ops" in given:
        ops = given["ops"] if isinstance(given["ops"], list) else [given["ops"]]
        given["ops"] = tuple(names.choose("op", op, OPS) for op in ops)
    if "rounding" in given:
        given["rounding"] = names.choose("rounding", given["rounding"], el.ROUNDINGS[:-1])
    for key in given.keys() & {"accumulate", "inputs"}:
        given[key] = definitions.format(given[key])
    if "sparsity" in given:
        given["sparsity"] = get_pattern(given["sparsity"])
    check_count("promote_every", given.get("promote_every", 0), 0)
    return replace(base, **given)
