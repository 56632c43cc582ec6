#!/usr/bin/env bash
# Does a step wait for the disk? Delays every sync by 30 ms and runs a short latency workload:
# 30 ms a step or more means that it does. Needs strace.
#   PEERS=some/dir fsync_check.sh headrace embedded
set -euo pipefail
exec strace -f -qq --seccomp-bpf -o /dev/null -e trace=fsync,fdatasync \
  -e inject=fsync,fdatasync:delay_exit=30000 \
  "$PEERS/$1/bin/python" "$(dirname "$0")/bench_$1.py" latency --mode "$2" --steps 40 --warmup 1 --repeat 1
