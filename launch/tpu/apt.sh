# Sourced on a TPU worker: installs system packages.
# shellcheck shell=bash

apt_install() {
  local apt=(sudo DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get -qq -y) _
  # Unattended upgrades hold apt's locks after a boot, and `update` cannot be told to wait.
  for _ in {1..30}; do
    "${apt[@]}" update && break
    sleep 10
  done
  "${apt[@]}" -o DPkg::Lock::Timeout=900 install "$@"
}
