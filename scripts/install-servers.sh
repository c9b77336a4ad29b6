#!/bin/sh
# Installs the programs that the tests run from the system's packages. espeak-ng speaks for Whisper.
set -eu

has() { command -v "$1" >/dev/null; }

if has nats-server && has redis-server && has espeak-ng; then
    exit 0
fi

sudo=
[ "$(id -u)" = 0 ] || sudo=sudo

if has apt-get; then
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq nats-server redis-server espeak-ng
elif has brew; then
    brew install nats-server redis espeak-ng
else
    echo "Install nats-server, redis-server and espeak-ng from your packages, then try again." >&2
    exit 1
fi
