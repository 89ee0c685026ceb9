# Kills all processes of the session $1 but this shell, also those in groups of their own.
gradlo_sweep() {
  gradlo_session=$1
  # One may start another before it is killed.
  for gradlo_round in 1 2 3 4 5; do
    gradlo_found=
    for gradlo_process in /proc/[0-9]*; do
      # The name in brackets may hold anything. Then come state, parent, group and session.
      gradlo_stat=
      while read -r gradlo_line; do gradlo_stat=$gradlo_line; done <"$gradlo_process/stat"
      set -- ${gradlo_stat##*)}
      if [ "$4" = "$gradlo_session" ] && [ "$gradlo_process" != /proc/$$ ]; then
        kill -KILL "${gradlo_process#/proc/}" && gradlo_found=1
      fi
    done
    [ "$gradlo_found" ] || break
  done 2>/dev/null
}
