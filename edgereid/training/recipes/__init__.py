"""Lists the built-in recipes, which are the TOML files in this directory."""

from pathlib import Path

BUILT_IN_RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
