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
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      # The snapshot of the API and the lints follow one release of the tools.
      - run: rustup toolchain install 1.95.0 --profile default && rustup default 1.95.0
      - run: .ci/run

  others:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: cargo test --workspace
      # Without an adapter these tests say that they skip.
      - run: cargo test -p conformance --features gpu --test gpu -- --nocapture
      - if: runner.os == 'macOS'
        run: cargo test -p gannet-kernels --features cpu-accelerate --lib -- gemm accelerate
