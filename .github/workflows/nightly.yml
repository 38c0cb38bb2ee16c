# Every test that .ci/run has no time for.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  suite:
    strategy:
      fail-fast: false
      matrix:
        target: [test-vm, test-race, test-faults, test-volumes, test-update-long, test-release, test-conformance, test-upgrade-path]
    uses: ./.github/workflows/make.yml
    with:
      command: make ${{ matrix.target }}
      minutes: 300
