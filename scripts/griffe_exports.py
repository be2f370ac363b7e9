"""A griffe extension that gives the API reference `edgereid.__all__`, which is computed at import time."""

import importlib
from typing import Any

import griffe


class RuntimeExports(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        if pkg.name == "edgereid":
            pkg.exports = list(importlib.import_module(pkg.name).__all__)
