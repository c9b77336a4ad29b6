#!/bin/sh
# Builds an image's virtual environment. Run it from the repository's root:
#
#     install.sh dependencies|package gateway|scheduler|cpu|cuda|npu FOLDER
#
# torch comes from TORCH_INDEX_URL, or for cuda from CUDA_TORCH_INDEX_URL. If that is blank, it
# comes from pip's own index, like everything else.
set -eu
step=$1 variant=$2 venv=$3

refuse() {
    echo "install.sh: $*" >&2
    exit 1
}

pip() { "$venv/bin/pip" --no-cache-dir --disable-pip-version-check "$@"; }
install_pinned() { pip install --constraint constraints.txt ${chosen_torch:-} "$@"; }
pin() { sed -n "s/^$1==//p" constraints.txt; }

create_venv() {
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        refuse "the base image has $(python3 --version); choose one with Python 3.11 or newer"
    python3 -m venv "$@" "$venv"
}

# Takes an index, which may be blank, and a requirement. PyTorch's indexes lack our versions of
# torch's dependencies, so those are left for later.
install_torch() {
    pip install --no-deps ${1:+--index-url "$1"} "$2" ||
        refuse "cannot install $2 from ${1:-the default index}; name an index that has it in" \
            "TORCH_INDEX_URL, or for the CUDA image in CUDA_TORCH_INDEX_URL"
    # Or pip would get around a conflict by taking another build of the same release.
    chosen_torch=torch===$(pip show torch | sed -n 's/^Version: //p')
}

# Prints the release of CUDA that torch is built for, if any. torch need not be importable yet.
torch_cuda() {
    "$venv/bin/python" - <<'PYTHON'
import importlib.metadata, runpy
path = importlib.metadata.distribution("torch").locate_file("torch/version.py")
print(runpy.run_path(str(path))["cuda"] or "")
PYTHON
}

# Installs the package's own requirements, those for images and audio, and the variant's extra.
install_requirements() {
    "$venv/bin/python" - "$variant" >"$venv/requirements.txt" <<'PYTHON'
import sys, tomllib
with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
extras = project["optional-dependencies"]
print(*project["dependencies"], *extras["images"], *extras["audio"], sep="\n")
print(*extras.get(sys.argv[1], []), sep="\n")
PYTHON
    install_pinned --requirement "$venv/requirements.txt"
}

# xgrammar asks for it on x86-64, for a CUDA kernel that we never call.
remove_triton() { pip uninstall --yes triton; }

case $step/$variant in
dependencies/gateway | dependencies/scheduler)
    create_venv
    pip install "pip>=25.1" # the first to read dependency groups
    install_pinned --group "$variant"
    ;;
dependencies/cpu)
    create_venv
    install_torch "${TORCH_INDEX_URL:-}" "torch==$(pin torch)"
    install_requirements
    remove_triton
    ;;
dependencies/cuda)
    create_venv
    if [ -n "${CUDA_TORCH_INDEX_URL:-}" ]; then
        install_torch "$CUDA_TORCH_INDEX_URL" "torch==$(pin torch)"
    else
        install_torch "" "torch===$(pin torch)" # == would prefer a mirror's +cpu build
    fi
    cuda=$(torch_cuda)
    [ -n "$cuda" ] ||
        refuse "this torch is built without CUDA; set CUDA_TORCH_INDEX_URL to an index of CUDA builds"
    install_pinned triton ||
        refuse "cannot install torch's dependencies with Triton $(pin triton), which the tests use;" \
            "if torch requires another, run \`make pin\`"
    install_requirements
    ;;
dependencies/npu)
    # CANN's compiler runs in our process, and imports packages of the base image's interpreter.
    create_venv --system-site-packages
    install_torch "${TORCH_INDEX_URL:-}" "torch==$(pin torch)"
    cuda=$(torch_cuda)
    [ -z "$cuda" ] ||
        refuse "torch-npu cannot be imported beside this torch, which is built for CUDA $cuda;" \
            "set TORCH_INDEX_URL to an index of CPU builds"
    install_pinned "torch-npu==$(pin torch).*" ||
        refuse "cannot install a torch-npu for torch $(pin torch) and $(python3 --version);" \
            "pin a release of torch that torch-npu has in constraints.txt"
    install_requirements
    remove_triton
    ;;
package/cpu)
    pip install --no-deps .
    # A failed build of the kernels does not fail the install.
    "$venv/bin/python" -P -c 'import stanchion_worker._kernels'
    ;;
package/gateway | package/scheduler | package/cuda | package/npu)
    pip install --no-deps --config-settings wheel.cmake=false .
    ;;
*)
    refuse "there is no step '$step' for '$variant'"
    ;;
esac
