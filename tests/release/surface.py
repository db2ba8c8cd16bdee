"""The public surface as data: names with their parameters, settings, flags and stored fields."""

import argparse
import importlib
import inspect

PUBLIC_MODULES = ("remediate", "remediate.p2p", "remediate.facts", "remediate.inventory", "remediate.cli")


def public_names():
    modules = map(importlib.import_module, PUBLIC_MODULES)
    return {
        f"{module.__name__}.{name}": parameters(getattr(module, name))
        for module in modules
        for name in module.__all__
    }


def parameters(member):
    """Each with its kind and its default, in order."""
    if not callable(member) or (inspect.isclass(member) and issubclass(member, Exception)):
        return []
    return [
        [each.name, each.kind.name, "required" if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(member).parameters.values()
    ]


def flags(parser):
    """Such as `verify --json` and `plan file`."""
    found = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            found += [f"{name} {flag}" for name, command in action.choices.items() for flag in flags(command)]
        else:
            found += action.option_strings or [action.dest]
    return found


def fields(model):
    """Every field of a model, nested ones too, and every value that a fixed choice allows."""
    schema = model.model_json_schema()

    def walk(path, part):
        if "$ref" in part:
            part = schema["$defs"][part["$ref"].rpartition("/")[2]]
        yield from (f"{path}={value}" for value in part.get("enum", ()))
        for name, inner in part.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from walk(f"{path}.{name}", inner)
        contained = [part.get("items"), part.get("additionalProperties")]
        for inner in (*contained, *part.get("anyOf", ()), *part.get("oneOf", ())):
            if isinstance(inner, dict):
                yield from walk(path, inner)

    return sorted(set(walk(model.__name__, schema)))
