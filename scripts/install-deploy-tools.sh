#!/bin/sh
# Puts the programs that `make test-deploy` runs in FOLDER/bin, unless they are on the path.
# They come from conda-forge, except promtool and Chromium, which come from Debian.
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
