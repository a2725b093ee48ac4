#!/bin/sh
# install.sh VENV WHEELS REQUIREMENTS: from the folder WHEELS, which it uses up, if one is named; else from an index.
# sb's own `export` lines come on standard input, where a proxy's password is in no process list.
set -eu
eval "$(cat)"
if [ -n "$2" ]; then
    wheels=$2
    trap 'rm -rf "$wheels"' EXIT
    export PIP_NO_INDEX=1 PIP_FIND_LINKS="$wheels"
fi
printf '%s\n' "$3" >"$1/requirements.txt"
"$1/bin/python" -m pip install --quiet --no-cache-dir --no-compile --disable-pip-version-check \
    --requirement "$1/requirements.txt"
