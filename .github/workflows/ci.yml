name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
        include:
          # The GPU kernels hold JAX back in the other two, but a CPU or a TPU gets the latest.
          - python: "3.13"
            latest: "1"
    env:
      BERTJAX_LATEST_JAX: ${{ matrix.latest }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # The tests, lint and a strict build of the manual. The public data sets are not in the
      # repository, so their tests skip here.
      - run: .ci/run --without-data
      - uses: actions/upload-artifact@v4
        if: matrix.python == '3.12'
        with:
          name: manual
          path: build/site
      - run: tests/installed.sh
