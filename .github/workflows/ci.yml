# This workflow has not run yet.
name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  run:
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make dist]
    name: ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The compatibility tests build the released commit.
      - uses: mamba-org/setup-micromamba@v2
      - name: Allow the tests their own namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: ${{ matrix.command }}
      - if: matrix.command == 'make dist'
        uses: actions/upload-artifact@v4
        with:
          name: dist
          path: build/dist
