"""Recipes by name, or from a TOML file. docs/recipes.md describes the format."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from bittrue.base import names
from bittrue.base.errors import BittrueError, check_count
from bittrue.base.text import is_toml_path, known_keys, located, read_toml
from bittrue.formats import elements as el
from bittrue.formats.definitions import Definitions, arguments_of
from bittrue.formats.elements import Format
from bittrue.formats.schemes import CLIPS, Encoding, Scheme, get_encoding, get_scheme
from bittrue.formats.sparsity import GROUPS, get_pattern
from bittrue.recipes.recipe import METHODS, OPS, RECIPES, Recipe, Rule
from bittrue.recipes.training import ESTIMATORS, Backward, Delayed

VERSION = 1
_WIDE = (el.BF16, el.FP16, el.TF32, el.FP32)
_CACHES = {fmt.name: fmt for fmt in (el.E4M3, el.E5M2)}
_CHOICES = METHODS | {"estimator": tuple(ESTIMATORS)}  # the fields of a rule that an option fills with its own name
_OPTIONS = (*GROUPS, *CLIPS[1:], "static", *(choice for choices in _CHOICES.values() for choice in choices), "kv8")
_BACKWARD_OPERANDS = {"grad_input": "weights", "grad_weight": "activations"}


def get_recipe(recipe: Recipe | Path | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if is_toml_path(recipe):
        return _load(Path(recipe))
    return _named(recipe)


def _named(spelt: object) -> Recipe:
    """A built-in recipe, then any options: "nvfp4+four_over_six", "fp8+2:4+wanda"."""
    name, *options = spelt.split("+") if isinstance(spelt, str) else [spelt]
    if (found := names.find(name, RECIPES)) is None:
        raise names.unknown("recipe", name, RECIPES, ", or a .toml file")
    chosen = [names.choose("recipe option", option, _OPTIONS) for option in options]
    rule = found.rules[0]
    with located("+".join([found.name, *chosen])):
        for rivals in (GROUPS, *_CHOICES.values()):
            if len(given := [option for option in chosen if option in rivals]) > 1:
                raise BittrueError(f"+{given[0]} and +{given[1]} do the same job; keep one.")
        for option in sorted(chosen, key=lambda option: option not in GROUPS):
            rule = _with_option(rule, option)
    cache = el.E4M3 if "kv8" in chosen else None
    return replace(found, name="+".join([found.name, *chosen]), rules=(rule,), kv_cache=cache)


def _with_option(rule: Rule, option: str) -> Rule:
    live = rule.activations if isinstance(rule.activations, Scheme) else None
    if option in GROUPS:
        return replace(rule, sparsity=option)
    if option == "static":  # A scale for each token cannot be known ahead, so one for the tensor takes its place.
        per_token = live and live.block == "row"
        return replace(rule, static=True, activations=live.varied(block="tensor") if live and per_token else live)
    if option in CLIPS:
        if not isinstance(rule.weights, Scheme):
            raise BittrueError(f"{rule.weights} has no scales, so +{option} has nothing to choose; leave it out.")
        # Only Four over Six is cheap enough for a GPU to apply to activations as they come.
        activations = live.varied(clip=option) if live and option.startswith("four") else rule.activations
        return replace(rule, weights=rule.weights.varied(clip=option), activations=activations)
    changes: dict[str, Any] = {key: option for key, choices in _CHOICES.items() if option in choices}
    return replace(rule, **changes)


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
        top = known_keys(table, ("dtype", "kv_cache", "formats", "schemes", "rules"))
        if not isinstance(top.get("rules"), list) or not top["rules"]:
            raise BittrueError("it has no rules; add a [[rules]] table.")
        rules, definitions = [], Definitions(top)
        for number, entry in enumerate(top["rules"], 1):
            with located(f"rule {number}"):
                rules += _rules(entry, definitions)
        cache = _CACHES[names.choose("kv_cache", top["kv_cache"], _CACHES)] if "kv_cache" in top else None
        return Recipe(path.stem, tuple(rules), wide_format(top["dtype"]) if "dtype" in top else None, cache)


def _rules(entry: object, definitions: Definitions) -> list[Rule]:
    """One for each name that the table matches."""
    given = known_keys(entry, ("recipe", *(field.name for field in fields(Rule))))
    base = _named(given.pop("recipe")) if "recipe" in given else Recipe("", (Rule(),))
    if base.kv_cache:
        raise BittrueError('+kv8 is for the whole model; write kv_cache = "e4m3" above the rules.')
    match = given.pop("match", "*")
    matches = match if isinstance(match, list) and match else [match]
    for key, name in (*(("match", name) for name in matches), ("instruction", given.get("instruction", "any"))):
        if not isinstance(name, str) or not name:
            raise BittrueError(f"{key}={name!r} is not allowed; give a name in quotes.")
    for key in given.keys() & _CHOICES.keys():
        given[key] = names.choose(f"{key} method", given[key], _CHOICES[key])
    for key in given.keys() & {"weights", "activations"}:
        given[key] = _operand(given[key], definitions)
    for key in given.keys() & _BACKWARD_OPERANDS.keys():
        with located(key):
            given[key] = _backward(given[key], _BACKWARD_OPERANDS[key], getattr(base.rules[0], key), definitions)
    if (delayed := given.get("delayed")) is not None:
        with located("delayed"):
            given["delayed"] = (
                None if delayed is False else Delayed(**arguments_of(Delayed, {} if delayed is True else delayed))
            )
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
    return [replace(base.rules[0], match=name, **given) for name in matches]


def _operand(entry: object, definitions: Definitions) -> Encoding | None:
    return None if names.find(entry, {"wide": True}) else definitions.encoding(entry)


def _backward(entry: object, operand: str, base: Backward | None, definitions: Definitions) -> Backward:
    given = known_keys(entry, [operand if field.name == "operand" else field.name for field in fields(Backward)])
    for key in given.keys() & {"gradients", operand}:
        given["operand" if key == operand else key] = _operand(given.pop(key), definitions)
    return replace(base or Backward(), **given)
