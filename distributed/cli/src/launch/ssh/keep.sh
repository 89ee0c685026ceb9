# The parent of one rank on a host. The launcher defines gradlo_run, gradlo_ready and gradlo_ended.
# The first line of the input starts the rank, and each other is a signal for it. When the input
# ends, the launcher is gone or the host is shutting down, and the rank gets 30 seconds to save.
gradlo_signals='HUP INT QUIT TERM USR1 USR2'
gradlo_setsid=$(command -v setsid) || { echo 'the host has no setsid' >&2; exit 1; }
echo "$gradlo_ready"
read -r gradlo_go || exit
exec 3<&0 4>&1 </dev/null
trap : $gradlo_signals

gradlo_obey() {
  trap '' $gradlo_signals
  while read -r gradlo_signal && [ "$gradlo_signal" != KILL ]; do
    kill -"$gradlo_signal" -"$1" || kill -"$gradlo_signal" "$1"
  done
  if [ "$gradlo_signal" != KILL ] && kill -TERM -"$1"; then
    gradlo_waits=0
    while kill -0 "$1" && [ $((gradlo_waits += 1)) -le 30 ]; do sleep 1; done
  fi
  gradlo_sweep "$1"
}

# A rank that could not print would fail before it has saved.
gradlo_relay() {
  trap '' $gradlo_signals PIPE
  cat || cat >/dev/null
}

{
  {
    trap : $gradlo_signals
    # This subshell becomes the rank, in a session of its own.
    (
      read -r gradlo_rank gradlo_rest </proc/self/stat
      (gradlo_obey "$gradlo_rank" <&3 >/dev/null 2>&1 4>&- &)
      exec 3<&- 4>&-
      gradlo_run
    )
    gradlo_status=$?
    echo "$gradlo_ended$gradlo_status"
    echo "$gradlo_ended$gradlo_status" >&2
  } 2>&5 5>&- | gradlo_relay >&4 2>/dev/null 5>&-
} 5>&1 | gradlo_relay >&2 2>/dev/null
