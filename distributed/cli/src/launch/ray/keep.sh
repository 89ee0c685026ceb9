# The parent of one rank, which Ray has made the leader of a session. The launcher defines
# gradlo_run and gradlo_gate. Ray's SIGTERM goes to all processes of the job.
unset RAY_JOB_CONFIG_JSON_ENV_VAR
gradlo_waits=0
until [ -e "$gradlo_gate" ]; do
  [ $((gradlo_waits += 1)) -lt 9000 ] || exit 1
  sleep 0.1
done
trap : TERM
(gradlo_run) </dev/null
gradlo_status=$?
gradlo_sweep $$
exit $gradlo_status
