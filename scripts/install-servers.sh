#!/bin/sh
# Installs nats-server and redis-server, which the tests run, from the system's packages.
set -eu

has() { command -v "$1" >/dev/null; }

if has nats-server && has redis-server; then
    exit 0
fi

sudo=
[ "$(id -u)" = 0 ] || sudo=sudo

if has apt-get; then
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq nats-server redis-server
elif has brew; then
    brew install nats-server redis
else
    echo "Install nats-server and redis-server with your package manager, then try again." >&2
    exit 1
fi
