# What test-gpu.sh and test-npu.sh share. They set `target` and `known_parts`, source this, and
# define a function for each part.
set -u
cd "$(dirname "$0")/.." || exit
python=$1
shift
export PYTHONPATH="$PWD:$PWD/shared:$PWD/services/worker:$PWD/build/gpu-site${PYTHONPATH:+:$PYTHONPATH}"
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

stop() {
    echo "$target: $1" >&2
    exit 2
}

run_parts() {
    "$python" -c 'import msgspec, pydantic_settings' 2>/dev/null ||
        "$python" -m pip install --quiet --no-index --find-links build/gpu-wheels \
            --target build/gpu-site msgspec pydantic-settings ||
        stop "msgspec or pydantic-settings is missing; install them, or run \`make gpu-wheels\` where there is a network and bring build/gpu-wheels"
    failed=
    for part in ${*:-$known_parts}; do
        echo "== $part"
        case " $known_parts " in
        *" $part "*) "$part" || failed="$failed $part" ;;
        *) stop "there is no part $part; choose among: $known_parts" ;;
        esac
    done
    [ -z "$failed" ] || stop "failed:$failed"
}
