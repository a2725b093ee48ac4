#!/bin/sh
# remove.sh LABEL LIST: removes the containers with that label, and the images that the file LIST names.
set -eu
if [ -n "$($DOCKER ps --quiet --filter "label=$1" --filter status=running)" ]; then
    echo "a run is using it; wait for that, or interrupt it" >&2
    exit 1
fi
for container in $($DOCKER ps --all --quiet --filter "label=$1"); do
    $DOCKER rm --force "$container"
done
kept=
if [ -f "$2" ]; then
    while read -r image; do
        if $DOCKER image inspect "$image" >/dev/null 2>&1; then $DOCKER image rm "$image" || kept=yes; fi
    done <"$2"
fi
$DOCKER image prune --force --filter label=sb.kind
if [ -n "$kept" ]; then
    echo "remove that container, and try again" >&2
    exit 1
fi
