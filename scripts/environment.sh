# Sourced by the other scripts: makes a virtual environment, installs the checkout, and activates it.
#   VENV    where it lives (default .venv)
#   PYTHON  the interpreter to make it from (default python3)
#   USE_UV  if set, installs with uv, which unpacks torch about three times as fast as pip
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

# uv does not read pip's settings, so they are passed on, and it chooses versions as pip would.
install_with_uv() {
    local settings=(--index-strategy unsafe-best-match) name values value
    while read -r name values; do
        for value in $values; do settings+=("--$name" "$value"); done
    done < <(python -m pip config list |
        sed -En "s/^[^.]*\.(index-url|extra-index-url|find-links|constraint)='(.*)'$/\1 \2/p")
    python -m pip install --quiet --disable-pip-version-check uv &&
        uv pip install --quiet --no-cache "${settings[@]}" "$@"
}

stamp="$VENV/installed-$( (echo "$@"; cat pyproject.toml) | cksum | cut -d' ' -f1)"
if [ ! -e "$stamp" ]; then
    echo "Installing into $VENV. The first time, torch takes a few minutes." >&2
    if [ -z "${USE_UV:-}" ] || ! install_with_uv "$@"; then
        python -m pip install --quiet --no-compile --disable-pip-version-check "$@"
    fi
    touch "$stamp"
fi
