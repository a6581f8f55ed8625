#!/usr/bin/env bash
# Runs a config on several hosts: launch/ssh.sh CONFIG CHIEF_HOST WORKER_HOST... [key=value ...]
#
# It stays until the run is over. However it ends, by Ctrl-C or otherwise, every task is told to stop, and the
# chief saves. Each host needs this checkout, and logs in without a password. A host may be named twice.
#
# TFDIST_REMOTE_DIR     the checkout on the hosts (default: its path here); `directory` is relative to it
# TFDIST_REMOTE_PYTHON  a Python there that has tfdist; unless set, launch/task.sh installs one
# TFDIST_SSH            the ssh command, with any options (default: ssh)
# TFDIST_PORT           the chief's (default: 2222)
# TFDIST_TOKEN          the run's token (default: ~/.tfdist/token here); it travels on ssh's standard input
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

fail() {
  printf 'Error: %s\nusage: %s CONFIG CHIEF_HOST WORKER_HOST... [key=value ...]\n' "$1" "$0" >&2
  exit 2
}

quote() {
  local word escaped="'\\''"
  for word; do printf "'%s' " "${word//\'/$escaped}"; done
}

# Prints the user's own token, which is made as tfdist would make it, or a new one if the home cannot keep it private.
# This is done in the shell, because the machine that runs this script need not have tfdist installed.
own_token() (
  umask 077
  file=${HOME:-/dev/null}/.tfdist/token
  new=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
  [ -d "${file%/*}" ] || mkdir "${file%/*}" || true
  if [ ! -e "$file" ] && draft=$(mktemp "$file.XXXXXX"); then
    echo "$new" >"$draft" && ln "$draft" "$file" || true
    rm "$draft"
  fi
  if [ -s "$file" ] && [ -O "$file" ] && [ -n "$(find -L "$file" -perm 600)" ]; then cat "$file"; else echo "$new"; fi
) 2>/dev/null

[ -f "${1:-}" ] || fail "the first argument must be a config file"
config=$1 hosts=() settings=() workers="" port=${TFDIST_PORT:-2222}
for word in "${@:2}"; do
  if [[ $word == *=* ]]; then
    settings+=("$word")
  elif [[ $word =~ ^([A-Za-z0-9_][A-Za-z0-9_.-]*@)?[A-Za-z0-9][A-Za-z0-9_.-]*$ ]]; then
    [ ${#hosts[@]} -eq 0 ] || workers+="\"${word#*@}:$port\","
    hosts+=("$word")
  else
    fail "$(printf %q "$word") is neither [user@]host nor key=value"
  fi
done
[ ${#hosts[@]} -ge 2 ] || fail "name a host for the chief, and at least one for a worker"
settings+=("cluster.chief=${hosts[0]#*@}:$port" "cluster.worker=[$workers]" cluster.ps=null cluster.evaluator=null)

# Runs on each host. The task is stopped when standard input closes, which outlasts even a SIGKILL here.
# shellcheck disable=SC2016
remote='
cd "$1" || exit 2
[ -z "$2" ] || export TFDIST_PYTHON=$2
IFS= read -r token && read -r encoded || exit 1
export TFDIST_TOKEN=$token
config=$(mktemp)
printf %s "$encoded" | base64 --decode >"$config"
exec 3<&0
launch/task.sh "$3" "$4" "$config" "${@:5}" 3<&- &
task=$!
{ read -r <&3; kill "$task"; } >/dev/null 2>&1 &
wait "$task"
code=$?
kill $! 2>/dev/null
rm -f "$config"
exit $code'

token=${TFDIST_TOKEN:-$(own_token)}
pipes=$(mktemp -d) sessions=() inputs=()
read -ra ssh <<<"${TFDIST_SSH:-ssh}"
for position in "${!hosts[@]}"; do
  if [ "$position" -eq 0 ]; then task=(chief 0); else task=(worker $((position - 1))); fi
  command=$(quote bash -c "$remote" tfdist "${TFDIST_REMOTE_DIR:-$root}" "${TFDIST_REMOTE_PYTHON:-}" "${task[@]}" "${settings[@]}")
  mkfifo "$pipes/$position"
  (
    trap '' INT
    for input in ${inputs[@]+"${inputs[@]}"}; do eval "exec $input>&-"; done
    "${ssh[@]}" -T -o BatchMode=yes -o ConnectTimeout=30 -o ServerAliveInterval=15 -- "${hosts[position]}" "$command" \
      <"$pipes/$position" 2>&1 | while IFS= read -r line; do printf '%s-%s | %s\n' "${task[@]}" "$line"; done
  ) &
  sessions+=($!) inputs+=($((position + 10)))
  eval "exec $((position + 10))>\"\$pipes/\$position\""
  (printf '%s\n%s\n' "${token%%$'\n'*}" "$(base64 <"$config" | tr -d '\n')" >&$((position + 10))) || true
done
rm -r "$pipes"

stop_all() {
  for input in "${inputs[@]}"; do eval "exec $input>&-"; done
  wait
  exit "$1"
}
trap 'stop_all 130' INT
trap 'stop_all 143' TERM
code=0
wait "${sessions[0]}" || code=$?
stop_all "$code"
