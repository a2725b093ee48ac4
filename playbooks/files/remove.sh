#!/bin/sh
# remove.sh LABEL LIST: removes the containers with that label, and the images that the file LIST names.
set -eu
for container in $(docker ps --all --quiet --filter "label=$1"); do
    docker rm --force "$container"
done
if [ -f "$2" ]; then
    while read -r image; do
        if docker image inspect "$image" >/dev/null 2>&1; then docker image rm "$image"; fi
    done <"$2"
fi
docker image prune --force --filter label=sb.kind
