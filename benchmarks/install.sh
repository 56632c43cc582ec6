#!/usr/bin/env bash
# Install Headrace and its peers, each in its own environment under $PEERS.
#   PEERS=some/dir benchmarks/install.sh [NAME...]
# Needs uv. Flink and Spark need Java 17, Restate npm, and Temporal micromamba.
set -euo pipefail
: "${PEERS:?set PEERS to the folder that will hold the environments}"
export SCARF_ANALYTICS=false DO_NOT_TRACK=1

venv() {
  local dir=$PEERS/$1 python=3.11  # The peers' versions were measured on this one.
  [ "$1" != headrace ] || python=$(cat "$(dirname "$0")/../.python-version")
  shift
  uv venv --quiet --allow-existing --python "$python" "$dir"
  uv pip install --quiet --compile-bytecode --python "$dir/bin/python" "$@"
}

harness=(aiohttp uvloop psutil)
[ $# -gt 0 ] || set -- headrace batch bytewax flink spark dbos temporal restate
for name in "$@"; do
  case $name in
    headrace) venv headrace --reinstall-package headrace "$(dirname "$0")/..[kafka,mqtt,nats,postgres]" psutil pytest playwright ;;
    batch) venv batch duckdb==2.0.1 ;;
    bytewax) venv bytewax bytewax==0.21.1 msgspec ;;
    flink) venv flink apache-flink==2.3.0 ;;
    spark) venv spark pyspark==4.3.0 ;;
    dbos) venv dbos "${harness[@]}" dbos ;;
    temporal)
      venv temporal "${harness[@]}" temporalio
      micromamba create -q -y -p "$PEERS/temporal/server" -c conda-forge temporalio-cli ;;
    restate)
      venv restate "${harness[@]}" 'restate-sdk[serve]' granian hypercorn
      npm install --silent --ignore-scripts --no-audit --no-fund --no-update-notifier \
        --prefix "$PEERS/restate/server" @restatedev/restate-server ;;
    *) echo "nothing is named $name" >&2; exit 2 ;;
  esac
done
