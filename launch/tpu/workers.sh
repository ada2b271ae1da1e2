# Sourced by tpu.sh, whose options it reads: what is sent to the workers, and asked of them.
# shellcheck shell=bash disable=SC2154

checkout=.bertjax/checkout
code=(bertjax configs launch LICENSE pyproject.toml README.md setup.cfg)

# Without --node and --worker, gcloud reaches only the first worker of the first slice.
on_workers() { queued "$@" --node=all --worker=all ${iap:+--tunnel-through-iap}; }

job() { on_workers ssh "$name" "--command=bash $checkout/launch/tpu/job.sh $*"; }

pack_checkout() {
  COPYFILE_DISABLE=1 perform tar -czf "$scratch/bertjax-code.tgz" --exclude=__pycache__ \
    -C "$root" "${code[@]}"
}

install_checkout() {
  # Only the code is replaced, since a run with a relative --out lies beside it.
  local unpack="mkdir -p $checkout && cd $checkout && rm -rf ${code[*]} && tar -xzf ~/bertjax-code.tgz"
  on_workers scp "$scratch/bertjax-code.tgz" "$name:" &&
    on_workers ssh "$name" "--command=$unpack && bash launch/tpu/install.sh"
}

# Tells one bertjax command from another.
fingerprint() { quoted "${arguments[@]}" | cksum | cut -d ' ' -f 1; }

# The arguments go in a file too, so that no shell on the way reads them.
start_job() {
  local token file=$scratch/bertjax-job
  (
    umask 077
    {
      printf 'bucket=%q mount=%q fingerprint=%q\n' "$bucket" "$mount" "$(fingerprint)"
      printf 'arguments=(%s)\n' "$(quoted "${arguments[@]}")"
      for token in $([ -n "$dry_run" ] || token_names); do
        printf 'export %s=%q\n' "$token" "${!token}"
      done
    } >"$file"
  ) || return
  [ -z "$dry_run" ] || printf '# The job: bertjax %s\n' "$(quoted "${arguments[@]}")"
  on_workers scp "$file" "$name:" && job start "$(date +%s)-$RANDOM"
}

# Sets $report to a line for each worker: "HOST: running FINGERPRINT", "HOST: exited 0" and so on.
read_workers() {
  local script=$checkout/launch/tpu/job.sh
  local ask="if [ -f $script ]; then bash $script status; else echo \"job on \$(hostname): idle\"; fi"
  report=
  if [ -n "$dry_run" ]; then
    on_workers ssh "$name" "--command=$ask"
  elif ! report=$(on_workers ssh "$name" "--command=$ask" 2>"$scratch/error" |
    sed -n 's/^job on //p' | sort) || [ -z "$report" ]; then
    tail -n 5 "$scratch/error" >&2
    say "Some of the workers of $name do not answer."
    return 1
  fi
}

any_worker() { grep -qE ": ($1)$" <<<"$report"; }

all_workers() { ! grep -qvE ": ($1)$" <<<"$report"; }

require_idle() {
  require_active
  read_workers || exit 1
  ! any_worker 'running .*' || fail "A job is running on $name. Stop it first: $0 stop $name"
}

show_status() {
  local status=0
  read_state || return
  [ -n "$dry_run" ] || echo "$name: $state"
  [ "$state" = ACTIVE ] || return 0
  read_workers || status=$?
  [ -z "$report" ] || awk '$2 == "running" { $0 = $1 " " $2 } 1' <<<"$report"
  return "$status"
}

# Every worker's, since JAX's host 0 need not be worker 0.
show_logs() { require_active && job logs "$lines" ${follow:+--follow=name}; }
