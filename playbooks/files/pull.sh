#!/bin/sh
# pull.sh IMAGE [REGISTRY USER], with the password on standard input.
set -eu
if [ $# -gt 1 ]; then
    # Docker keeps a login in a file, so it gets one that lies in memory and does not last.
    login=$(mktemp -d /dev/shm/sb-XXXXXX)
    trap 'rm -rf "$login"' EXIT
    trap exit HUP INT TERM PIPE
    DOCKER="$DOCKER --host $($DOCKER context inspect --format '{{.Endpoints.docker.Host}}') --config $login"
    $DOCKER login --username "$3" --password-stdin "$2" >/dev/null
fi
$DOCKER pull "$1"
