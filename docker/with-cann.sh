#!/bin/bash
# Runs a command with CANN and the host's Ascend driver on its paths.
set -e
source /usr/local/Ascend/ascend-toolkit/set_env.sh
driver=/usr/local/Ascend/driver/lib64
export LD_LIBRARY_PATH=$driver:$driver/common:$driver/driver:$LD_LIBRARY_PATH
exec "$@"
