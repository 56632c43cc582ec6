#!/bin/sh
# The window job on Headrace, with its defaults: run_headrace.sh INPUT OUT
mkdir -p "$2/rows"
exec "$PEERS/headrace/bin/headrace" run "$(dirname "$0")/../../examples/window.xml" \
  --input "readings=$1" --output "minutes=$2/rows/rows.jsonl" --data "$2/state"
