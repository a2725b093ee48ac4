name: Tests

on:
  pull_request:
  push:
    branches: [main, "release/**"]
    tags: ["v*"]

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # The test hosts need Debian 12 and root. Their overlay disks cannot lie on the container's own overlay.
    container:
      image: python:3.11.13-bookworm
      options: --privileged --init
      volumes: [/var/lib]
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2 # for the linters
        with:
          init-shell: none
      - run: .ci/run
