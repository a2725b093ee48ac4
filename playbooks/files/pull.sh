#!/bin/sh
# pull.sh IMAGE [REGISTRY USER], with the password on standard input.
set -eu
if [ $# -gt 1 ]; then
    # Docker keeps a login in a file, so it gets one that does not last.
    DOCKER_CONFIG=$(mktemp -d)
    export DOCKER_CONFIG
    trap 'rm -rf "$DOCKER_CONFIG"' EXIT
    trap exit HUP INT TERM PIPE
    docker login --username "$3" --password-stdin "$2" >/dev/null
fi
docker pull "$1"
