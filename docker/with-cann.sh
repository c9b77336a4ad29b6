#!/bin/bash
# Runs a command with CANN and the host's Ascend driver on its paths. There is no `set -e`, which
# CANN's script is not written for.
settings=/usr/local/Ascend/ascend-toolkit/set_env.sh
if [ ! -r $settings ]; then
    echo "with-cann: user $(id -u) cannot read $settings;" \
        "build with a CANN_IMAGE whose toolkit was installed with --install-for-all" >&2
    exit 1
fi
source $settings
driver=/usr/local/Ascend/driver/lib64
export LD_LIBRARY_PATH=$driver:$driver/common:$driver/driver${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
exec "$@"
