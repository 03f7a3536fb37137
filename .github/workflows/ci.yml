name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  # The scenario whose matrix becomes a job matrix.
  SCENARIO: scenarios/slurm

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/set-up
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for torch and its CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run

  core:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.13"]
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/set-up
        with:
          python: ${{ matrix.python }}
      - run: make test-core PYTHON=python${{ matrix.python }}

  versions:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/set-up
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for three releases of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /opt/hostedtoolcache/CodeQL
      - run: make test-versions

  fresh-clone:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        runtime: [docker, namespaces]
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/set-up
      - run: make scenario-ddp RUNTIME=${{ matrix.runtime }}

  cells:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    outputs:
      matrix: ${{ steps.list.outputs.matrix }}
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/set-up
      - run: pip install -c constraints.txt .
      - id: list
        run: |
          matrix=$(distlab matrix "$SCENARIO")
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  cell:
    name: cell ${{ matrix.cell }}
    needs: cells
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.cells.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/set-up
      - run: pip install -c constraints.txt '.[slurm]'
      - id: run
        run: distlab run "$SCENARIO" --cell "$CELL" --out "$RUNNER_TEMP/run" --junit "$RUNNER_TEMP/junit.xml"
        env:
          CELL: ${{ matrix.cell }}
      - if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: run-${{ matrix.cell }}
          path: |
            ${{ runner.temp }}/run
            ${{ runner.temp }}/junit.xml

  long:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        target: [gallery, audit-sweep, hunt-sweep, soak, sweeps]
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/set-up
      - name: Make room for torch and its CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: mamba-org/setup-micromamba@v2
      - run: make ${{ matrix.target }}
