name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # pip would take a torch with gigabytes of CUDA libraries. The Makefile keeps one that is already there.
      - name: Install the CPU build of torch
        run: |
          python -m venv .venv
          pipx run uv pip install --python .venv --torch-backend cpu "$(grep -om1 'torch==[0-9.]*' Makefile)"
      - run: .ci/run
