"""Loads a built-in recipe or a recipe file, and applies overrides."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec.structs import fields

from edgereid.models.config import ConfigSection
from edgereid.models.registry import MODELS, AnyModelConfig
from edgereid.training.recipes import BUILT_IN_RECIPES
from edgereid.training.recipes.schema import Recipe
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.system.files import read_text

# Suggestions for other frameworks' key names, for which fuzzy matching would suggest the wrong key.
_KEY_SUGGESTIONS = {
    **dict.fromkeys(["epochs", "steps"], "schedule.length, with schedule.unit"),
    "lr": "optimizer.learning_rate",
}


def load_recipe(name: str, overrides: Mapping[str, object] | None = None) -> Recipe:
    """Loads the built-in recipe or the file `name`, with `overrides` such as `{"model.rows": 2}`."""
    path = BUILT_IN_RECIPES.get(name, Path(name))
    if not path.is_file():
        raise EdgeReidError(f"There is no recipe {name}. Pass a TOML file, or one of: {', '.join(BUILT_IN_RECIPES)}.")
    try:
        settings = msgspec.toml.decode(read_text(path))
        for key, value in (overrides or {}).items():
            _apply_override(settings, key, value)
        _validate_settings(settings)
        return msgspec.convert(settings, Recipe)
    except msgspec.DecodeError as error:
        raise EdgeReidError(f"Recipe {name}: {str(error).replace('`$.', '`')}") from error


def _apply_override(settings: dict[str, Any], key: str, value: object) -> None:
    section, _, name = key.rpartition(".")
    table = settings.setdefault(section, {}) if section else settings
    if not isinstance(table, dict):
        raise EdgeReidError(f"Cannot set {key}: {section} is not a section.")
    table[name] = os.fspath(value) if isinstance(value, os.PathLike) else value


def _validate_settings(settings: dict[str, Any]) -> None:
    """Raises EdgeReidError for an unknown key or choice. msgspec's own errors do not list the valid ones."""
    flattened: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flattened |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flattened[name] = value
    types = get_setting_types(flattened.get("model.kind"))
    for key, value in flattened.items():
        if key not in types:
            nearest = _KEY_SUGGESTIONS.get(key.rpartition(".")[2]) or difflib.get_close_matches(key, types, 1, 0)[0]
            raise EdgeReidError(f"The recipe has no setting {key}. The nearest is {nearest}.")
        choices = get_args(types[key])
        if get_origin(types[key]) is Literal and value not in choices:
            raise EdgeReidError(f"{key} is {value!r}, but must be one of {', '.join(choices)}.")


def get_setting_types(kind: object) -> dict[str, Any]:
    """Returns the type of each recipe key by dotted name, for the model `kind`, or for all if `kind` is unknown."""
    models = list(MODELS)
    selected = [model for model in models if model.__struct_config__.tag == kind] or models
    types: dict[str, Any] = {"model.kind": Literal[tuple(model.__struct_config__.tag for model in models)]}
    for field in fields(Recipe):
        if field.type in (AnyModelConfig, *ConfigSection.__subclasses__()):
            sections = selected if field.name == "model" else [field.type]
            types |= {f"{field.name}.{key.name}": key.type for section in sections for key in fields(section)}
        else:
            types[field.name] = field.type
    return types
