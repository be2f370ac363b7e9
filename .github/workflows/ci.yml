name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  EDGEREID_TEST_FILES: /tmp/test-models

jobs:
  static:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/setup
      - run: .ci/run static

  models:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/setup
      - run: .ci/run models
      - uses: actions/upload-artifact@v6
        with:
          name: test-models
          path: ${{ env.EDGEREID_TEST_FILES }}
          retention-days: 1

  test:
    needs: models
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        job: [tests, jetpack6, orin]
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/setup
      # It provides mediamtx, and Python 3.10 for x86 and for the emulated Orin.
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/download-artifact@v6
        with:
          name: test-models
          path: ${{ env.EDGEREID_TEST_FILES }}
      - run: .ci/run ${{ matrix.job }}
