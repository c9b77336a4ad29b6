#!/bin/sh
# Puts the programs that `make test-deploy` runs in FOLDER/bin, unless they are on the path.
# They come from conda-forge, except NATS, promtool and Chromium, which come from Debian.
set -eu
folder=$1
PATH=$folder/bin:$PATH

has() { for program; do command -v "$program" >/dev/null || return 1; done; }
needs() { has "$1" || { echo "Install $1, or else $2, then try again." >&2 && exit 1; }; }

if ! has helm docker-compose etcd kube-apiserver; then
    needs micromamba "helm, docker-compose, etcd and kube-apiserver"
    micromamba create --yes --quiet --prefix "$folder" --channel conda-forge \
        kubernetes-helm docker-compose etcd kubernetes-server
fi

# Debian 12's NATS is too old for the configuration that we ship, so Debian 13's is unpacked.
if nats-server --version | grep -q ' v2\.9\.'; then
    needs apt-get "NATS 2.10 or later"
    trixie=$folder/trixie
    mkdir -p "$folder/bin" "$trixie/lists/partial" && cd "$trixie"
    apt-get indextargets --no-release-info --format 'deb $(REPO_URI) trixie main' \
        'Release: bookworm' | head -n 1 >sources.list
    set -- -qq -o Dir::Etc::SourceList="$trixie/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State::Lists="$trixie/lists" -o Dir::Cache="$trixie"
    apt-get "$@" update && apt-get "$@" download nats-server/trixie
    dpkg --extract nats-server_*.deb .
    cp usr/sbin/nats-server ../bin/
fi

has chromium prometheus promtool && exit 0
needs apt-get "chromium, prometheus and promtool"
sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
$sudo apt-get update -qq
has chromium || $sudo env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core
if ! has prometheus promtool; then
    # Unpacked and not installed, which would start a server.
    mkdir -p "$folder/bin" "$folder/debian" && cd "$folder/debian"
    apt-get download -qq prometheus
    dpkg --extract prometheus_*.deb .
    cp usr/bin/prometheus usr/bin/promtool ../bin/
fi
