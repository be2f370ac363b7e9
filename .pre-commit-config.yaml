# These run from the project's own environment, so their versions are those of the lint extra.
repos:
  - repo: local
    hooks:
      - { id: ruff-check, name: ruff check, entry: ruff check --fix, language: system, types: [python] }
      - { id: ruff-format, name: ruff format, entry: ruff format, language: system, types: [python] }
      - { id: mypy, name: mypy, entry: mypy, language: system, types: [python], pass_filenames: false }
      - { id: imports, name: import-linter, entry: lint-imports, language: system, types: [python], pass_filenames: false }
