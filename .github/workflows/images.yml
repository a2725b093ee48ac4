name: Images

on:
  pull_request:
    paths: [dockerfiles/**, third_party/**, sb/native/**, .github/workflows/image*]
  push:
    branches: [main, "release/**"]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: images-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        kind: [cpu, cuda, rocm]
    # The variable can name a runner with more disk.
    runs-on: ${{ matrix.kind != 'cpu' && vars.GPU_IMAGE_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 180
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Choose the tags
        id: image
        env:
          KIND: ${{ matrix.kind }}
        run: .github/workflows/image-tags "$KIND" >>"$GITHUB_OUTPUT"
      - name: Make room for a GPU toolkit
        if: matrix.kind != 'cpu' && runner.environment == 'github-hosted'
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift /opt/hostedtoolcache
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        if: steps.image.outputs.push == 'true'
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - uses: docker/build-push-action@v6
        with:
          context: .
          file: dockerfiles/${{ matrix.kind }}.Dockerfile
          push: ${{ steps.image.outputs.push }}
          tags: ${{ steps.image.outputs.tags }}
          labels: |
            org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
            org.opencontainers.image.revision=${{ github.sha }}
          cache-from: ${{ steps.image.outputs.cache }}
          # Every stage, so that a change to sb/native does not rebuild the tools.
          cache-to: ${{ steps.image.outputs.push == 'true' && format('{0},mode=max', steps.image.outputs.cache) || '' }}
