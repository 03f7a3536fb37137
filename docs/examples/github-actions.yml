# A workflow for a project whose requirements.txt has distlab and torch: one job for each cell of scenario.yaml.
name: distlab

on: [push, pull_request]

permissions:
  contents: read

jobs:
  cells:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.list.outputs.matrix }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with: {python-version: "3.12", cache: pip}
      - run: pip install -r requirements.txt
      - id: list
        run: |
          matrix=$(distlab matrix scenario.yaml)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  cell:
    name: cell ${{ matrix.cell }}
    needs: cells
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.cells.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with: {python-version: "3.12", cache: pip}
      - run: pip install -r requirements.txt
      - name: Allow user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - id: run
        run: distlab run scenario.yaml --cell "$CELL" --out "$RUNNER_TEMP/run"
        env:
          CELL: ${{ matrix.cell }}
      - if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: run-${{ matrix.cell }}
          path: ${{ runner.temp }}/run
