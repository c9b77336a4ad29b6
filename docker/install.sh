#!/bin/sh
# Builds an image's virtual environment. Run it from the repository's root:
#
#     install.sh dependencies|package gateway|scheduler|cpu|cuda|npu FOLDER
#
# TORCH_INDEX_URL names an index with another build of torch, such as one without CUDA.
set -eu
step=$1 variant=$2 venv=$3

install() { "$venv/bin/pip" install --no-cache-dir --disable-pip-version-check "$@"; }

# Prints the package's own requirements, and those of the extra that is named after the variant.
requirements() {
    "$venv/bin/python" - "$variant" <<'PYTHON'
import sys, tomllib
with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
print(*project["dependencies"], *project["optional-dependencies"].get(sys.argv[1], []), sep="\n")
PYTHON
}

case $step/$variant in
dependencies/gateway | dependencies/scheduler)
    python3 -m venv "$venv"
    install "pip>=25.1" # the first to read dependency groups
    install --constraint constraints.txt --group "$variant"
    ;;
dependencies/cpu | dependencies/cuda | dependencies/npu)
    python3 -m venv "$venv"
    grep -v '^triton==' constraints.txt >"$venv/pins.txt" # a CUDA build of torch pins its own
    requirements >"$venv/requirements.txt"
    if [ -n "${TORCH_INDEX_URL:-}" ]; then
        install --index-url "$TORCH_INDEX_URL" "$(grep '^torch==' constraints.txt)"
    fi
    install --constraint "$venv/pins.txt" --requirement "$venv/requirements.txt"
    ;;
package/cpu)
    install --no-deps .
    # A failed build of the kernels does not fail the install.
    "$venv/bin/python" -P -c 'import stanchion_worker._kernels'
    ;;
package/gateway | package/scheduler | package/cuda | package/npu)
    install --no-deps --config-settings wheel.cmake=false .
    ;;
*)
    echo "install.sh: there is no step '$step' for '$variant'" >&2
    exit 2
    ;;
esac
