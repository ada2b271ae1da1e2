#!/usr/bin/env bash
# Sets bertjax up for this machine, then runs the quickstart or, given arguments, that command:
#   launch/local.sh
#   launch/local.sh pretrain --config bert-tiny --data my-text --out runs/mine
# BERTJAX_HARDWARE=cpu, cuda, cuda13 or tpu overrides what it detects.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

if [ $# -eq 0 ]; then
  set -- pretrain --config quickstart --out runs/quickstart
fi
words=("$@")

# given FLAG VALUE: whether the command has such a flag with such a value. Both are regular
# expressions, and case is ignored.
given() {
  local word previous=''
  for word in "${words[@]}"; do
    [[ $word == --* ]] || word=$previous=$word
    if [[ $word == --* && $word != *$'\n'* ]] && grep -qixE -- "--($1)=($2)" <<<"$word"; then
      return 0
    fi
    previous=${word/*=*/}
  done
  return 1
}

hardware=$(choose_hardware)
extras=()
[ "$hardware" = cpu ] || extras=("$hardware")
if [[ $hardware == cuda* ]]; then
  : # These extras have all that plans and kernels need.
elif [ "$1" = plan ]; then
  if given topology '(rtx|g[bh]|[abhlt])[0-9]+[a-z]*-.*'; then
    # A cluster's login node has no GPU, but may have the plug-in for its compute nodes.
    cuda=$(installed_cuda)
    extras=("${cuda:-gpu-plan}" ${extras[@]+"${extras[@]}"})
  fi
elif [ "$hardware" = cpu ] && given '(compute\.)?kernels|compute\.attention' fused; then
  extras=(triton)
fi
install ${extras[@]+"${extras[@]}"}

if [[ $1 == bench && $hardware == cuda* && ! " $* " =~ \ (--help|-h)\  ]] &&
  ! given peers false && ! given 'peer[-_]python' '.*'; then
  install_peer "$hardware" || echo "Warning: transformers did not install." >&2
fi

# So that the commands that bertjax suggests work as they are printed.
export BERTJAX_COMMAND=$0
exec "$venv/bin/bertjax" "$@"
