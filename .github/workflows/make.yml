# Runs one command as root, on a machine that has Go, Rust and nothing of Berth's.
name: make

on:
  workflow_call:
    inputs:
      command:
        type: string
        required: true
      minutes:
        type: number
        required: true

permissions:
  contents: read

jobs:
  run:
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ inputs.minutes }}
    # The tests make namespaces, cgroups and mounts, and the image is built from Debian's archive.
    container:
      image: debian:12
      options: --privileged --cgroupns=host
    steps:
      # The race detector needs a C compiler.
      - run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl bzip2 gcc g++ libc6-dev git make
      # The tests of adoption build the first release from the history.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      # dumbpipe and the tests' relay are built from their crates.
      - uses: dtolnay/rust-toolchain@1.95.0
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: ${{ inputs.command }}
