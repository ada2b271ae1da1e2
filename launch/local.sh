#!/usr/bin/env bash
# Sets bertjax up for this machine, then runs the quickstart or, given arguments, that command:
#   launch/local.sh
#   launch/local.sh pretrain --config bert-tiny --data my-text --out runs/mine
# BERTJAX_HARDWARE=cpu, cuda or tpu overrides what it detects.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

hardware=${BERTJAX_HARDWARE:-$(hardware_extra)}
case $hardware in
  cuda | tpu) install "$hardware" ;;
  cpu | "") install ;;
  *) echo "BERTJAX_HARDWARE must be cpu, cuda or tpu, not $hardware." >&2 && exit 2 ;;
esac

if [ $# -eq 0 ]; then
  set -- pretrain --config quickstart --out runs/quickstart
fi
# So that the commands that bertjax suggests work as they are printed.
export BERTJAX_COMMAND=$0
exec "$venv/bin/bertjax" "$@"
