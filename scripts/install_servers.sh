#!/usr/bin/env bash
# Unpack the servers that the connectors are tested on, without starting any system service.
#   scripts/install_servers.sh DIR && PATH=DIR/bin:DIR/sbin:$PATH make test
# Needs micromamba, and Debian's apt for NATS.
set -euo pipefail
root=${1:?give a folder}
micromamba create --quiet --yes --prefix "$root" --override-channels -c conda-forge mosquitto postgresql
cd "$root"
apt-get update -qq
apt-get download -qq nats-server 2>/dev/null
dpkg -x nats-server_*.deb nats
ln -sf "$PWD/nats/usr/sbin/nats-server" bin/
