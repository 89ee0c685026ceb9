# The parent of one rank on a host, in a session of its own. The launcher defines gradlo_run and
# gradlo_ended. Each line of the input is a signal to pass on. When the input ends, the launcher is
# gone or the host is shutting down, and the rank gets 30 seconds to save.
gradlo_signals='HUP INT QUIT TERM USR1 USR2'
exec 3<&0 4>&1 </dev/null
trap : $gradlo_signals

gradlo_obey() {
  trap '' $gradlo_signals
  while read -r gradlo_signal; do kill -"$gradlo_signal" -$$; done
  kill -TERM -$$
  sleep 30
  kill -KILL -$$
}

# A rank that could not print would fail before it has saved.
gradlo_relay() {
  trap '' $gradlo_signals PIPE
  cat || cat >/dev/null
}

{
  {
    trap : $gradlo_signals
    # Signals are read only once there is a process for them to end.
    ( (gradlo_obey <&3 >/dev/null 2>&1 4>&- &); exec 3<&- 4>&-; gradlo_run)
    gradlo_status=$?
    echo "$gradlo_ended$gradlo_status"
    echo "$gradlo_ended$gradlo_status" >&2
  } 2>&5 5>&- | gradlo_relay >&4 2>/dev/null 5>&-
} 5>&1 | gradlo_relay >&2 2>/dev/null
kill -KILL -$$
