# Sourced by the other scripts: makes a virtual environment, installs the checkout, and activates it.
#   VENV    where it lives (default .venv)
#   PYTHON  the interpreter to make it from (default python3)
# Arguments go to `pip install`. They are remembered, so a second run installs nothing.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV="${VENV:-.venv}"
unset PYTHONDONTWRITEBYTECODE  # without .pyc files, each process takes 20 seconds to import torch

if ! command -v "${CXX:-c++}" > /dev/null; then
    if [ "$(id -u)" = 0 ] && command -v apt-get > /dev/null; then
        apt-get update -q && apt-get install -y -q g++
    else
        echo "Inductor needs a C++ compiler: install g++ or clang++, or set CXX." >&2
        exit 1
    fi
fi

[ -x "$VENV/bin/python" ] || "${PYTHON:-python3}" -m venv "$VENV"
source "$VENV/bin/activate"

stamp="$VENV/installed-$( (echo "$@"; cat pyproject.toml) | cksum | cut -d' ' -f1)"
if [ ! -e "$stamp" ]; then
    echo "Installing into $VENV. The first time, torch takes a few minutes." >&2
    python -m pip install --quiet --no-compile --disable-pip-version-check "$@"
    touch "$stamp"
fi
