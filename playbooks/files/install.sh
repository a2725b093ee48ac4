#!/bin/sh
# install.sh VENV REQUIREMENTS: from the wheels in VENV/wheels if there are any, else from an index.
# sb's own `export` lines come on standard input, where a proxy's password is in no process list.
set -eu
eval "$(cat)"
cd "$1/wheels"
printf '%s\n' "$2" >requirements.txt
if ls ./*.whl >/dev/null 2>&1; then export PIP_NO_INDEX=1 PIP_FIND_LINKS=.; fi
../bin/python -m pip install --quiet --no-cache-dir --disable-pip-version-check --requirement requirements.txt
cd ..
rm -r wheels
