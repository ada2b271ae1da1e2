#!/usr/bin/env bash
# Runs on a TPU worker: mount.sh BUCKET FOLDER mounts the bucket so that hosts can share a run.
set -euo pipefail
# shellcheck source=launch/tpu/apt.sh
source "$(dirname "${BASH_SOURCE[0]}")/apt.sh"
bucket=$1 folder=$2
PATH=$PATH:$HOME/go/bin:/snap/bin

if ! command -v gcsfuse >/dev/null && ! apt_install gcsfuse; then
  # Not every image lists the repository that has it.
  apt_install fuse3
  sudo snap install go --classic
  CGO_ENABLED=0 go install github.com/googlecloudplatform/gcsfuse/v3@latest
fi
if ! mountpoint -q "$folder"; then
  sudo mkdir -p "$folder"
  sudo chown "$(id -u)" "$folder"
  # With its caches, one host would not see what another has just written.
  gcsfuse --metadata-cache-ttl-secs=0 --metadata-cache-negative-ttl-secs=0 "$bucket" "$folder"
fi

# A checkpoint is committed by renaming its folder. --rename-dir-limit would allow that in a flat
# bucket, but file by file, so a preemption could leave half a checkpoint that looks whole.
probe=$folder/.bertjax-probe-$(hostname)-$$
trap 'rm -rf "$probe" "$probe-renamed"' EXIT
if ! { mkdir "$probe" && touch "$probe/file" && mv "$probe" "$probe-renamed"; }; then
  echo "Error: Cannot write and rename a folder in $bucket. It needs a hierarchical namespace," \
    "and the TPU's service account needs roles/storage.objectUser on it." >&2
  exit 2
fi
