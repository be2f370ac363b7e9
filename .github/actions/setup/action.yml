name: Set up Python
description: Installs the Python of .python-version, and restores uv's package cache.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version-file: .python-version
    - uses: actions/cache@v5
      with:
        path: ~/.cache/uv
        key: uv-${{ hashFiles('pyproject.toml', '.python-version') }}
        restore-keys: uv-
