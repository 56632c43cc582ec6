#!/usr/bin/env bash
# Unpack the servers that the connectors and channels are tested on, without starting any system service.
#   scripts/install_servers.sh DIR && PATH=$PATH:DIR/bin:DIR/sbin make test
# It is for Debian. Without micromamba, it has apt install Mosquitto and PostgreSQL on the system, and there is no MinIO.
set -euo pipefail
root=${1:?give a folder}
apt-get update -qq
if command -v micromamba >/dev/null; then
  micromamba create --quiet --yes --prefix "$root" -c conda-forge mosquitto postgresql minio-server
else
  apt-get install -y -qq mosquitto postgresql
  mkdir -p "$root/bin"
  ln -sf /usr/sbin/mosquitto /usr/lib/postgresql/*/bin/{postgres,initdb} "$root/bin/"
fi
cd "$root"
apt-get download -qq nats-server 2>/dev/null
dpkg -x nats-server_*.deb nats
ln -sf "$PWD/nats/usr/sbin/nats-server" bin/
apt-get download -qq prometheus-alertmanager 2>/dev/null
dpkg -x prometheus-alertmanager_*.deb alertmanager
ln -sf "$PWD/alertmanager/usr/bin/prometheus-alertmanager" bin/
cp -rn alertmanager/usr/share/prometheus /usr/share/  # Debian's build looks for its templates there.
