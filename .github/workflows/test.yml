name: test
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ hashFiles('specdec_lab/tools/profiles.py') }}
      - run: python course.py test
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]  # the Mac has Apple silicon
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      SPECDEC_DEVICE: cpu  # a hosted Mac reports MPS but cannot use it, hence "not gpu" too
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: python course.py test --quick -m "not (real or browser or slow or gpu)"
      - name: The slow tests of the kernels and the models
        run: >-
          ${{ runner.os == 'Windows' && '.venv/Scripts/python' || '.venv/bin/python' }}
          -m pytest -m "slow and not (real or gpu)" tests/models
