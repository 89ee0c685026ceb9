# The nodes of a cluster on one machine: one network namespace each, with no route out.
# Node i is $subnet.(i+1), named node$i. It has its own copy of the folder $dir/t.
# A cluster's script sets dir, subnet and variables, defines start, and calls main:
#   up N | exec CMD... | lose I | down
# `exec` runs on node 0, or on node $NODE. `lose` kills all that runs on a node.
# CLUSTER_DIR is the state folder, made by `up` and removed by `down` (short: it holds sockets).
# It needs root and iproute2.
set -euo pipefail
dir=$(realpath -m "${CLUSTER_DIR:-${TMPDIR:-/tmp}/$(basename "$0").$UID}")
ns=gradlo$(cksum <<<"$dir" | cut -d' ' -f1)
variables=()

on() {
  ip netns exec "$ns-$1" unshare --uts sh -c \
    'hostname "node$1" && mount --bind "$0/hosts" /etc/hosts &&
     mount --bind "$0/node$1" "$0/t" && shift && exec "$@"' "$dir" "$@"
}

network() {
  echo "127.0.0.1 localhost" >"$dir/hosts"
  for ((i = 0; i < $1; i++)); do
    mkdir -p "$dir/t" "$dir/node$i"
    ip netns add "$ns-$i"
    echo "$ns-$i" >>"$dir/namespaces"
    echo "$subnet.$((i + 1)) node$i" >>"$dir/hosts"
    ip -n "$ns-$i" link set lo up
    if ((i == 0)); then
      ip -n "$ns-0" link add eth0 type bridge
    else
      ip -n "$ns-0" link add "v$i" type veth peer name eth0 netns "$ns-$i"
      ip -n "$ns-0" link set "v$i" master eth0 up
    fi
    ip -n "$ns-$i" addr add "$subnet.$((i + 1))/24" dev eth0
    ip -n "$ns-$i" link set eth0 up
  done
}

# Waits until the command prints the number $1.
await() {
  for _ in {1..240}; do
    count=$("${@:2}") || true
    if ((count == $1)); then return; fi
    sleep 0.25
  done
  echo "only $count of $1 nodes came up" >&2
  exit 1
}

# Ends only the processes in one of this cluster's namespaces.
empty() {
  for _ in {1..50}; do
    pids=$(ip netns pids "$1" 2>/dev/null) || break
    [[ $pids ]] || break
    # None lives to report another's end.
    xargs kill -STOP <<<"$pids" 2>/dev/null || true
    xargs kill -KILL <<<"$pids" 2>/dev/null || true
    sleep 0.1
  done
}

down() {
  [[ -O $dir && -f $dir/namespaces ]] || return 0
  while read -r n; do
    empty "$n"
    ip netns del "$n" || true
  done <"$dir/namespaces"
  rm -rf "$dir"
}

main() {
  case ${1:-} in
    up)
      [[ ${2:-} =~ ^[1-9][0-9]?$ ]] || { echo "up needs a node count" >&2; exit 2; }
      mkdir -m 755 "$dir" # fails if a cluster is already there
      trap 'tail -n 20 "$dir"/*.log >&2 || true; down' EXIT
      : >"$dir/namespaces"
      start "$2"
      trap - EXIT
      ;;
    exec) on "${NODE:-0}" env -u NODE no_proxy='*' NO_PROXY='*' CLUSTER="$(realpath "$0")" \
      CLUSTER_DIR="$dir" "${variables[@]}" "${@:2}" ;;
    lose) empty "$ns-$2" ;;
    down) down ;;
    *) echo "usage: $0 up N | exec CMD... | lose I | down" >&2; exit 2 ;;
  esac
}
