# Runs the stages of tests/gpu/check, which sources this file. Stages may run in the background.

outcome_directory=$(mktemp -d)
start_time=$EPOCHSECONDS
export SPT_NOENV=1 # Otherwise setproctitle overwrites the environment that kill_processes reads.

# kill_processes PATTERN: kills each process that a stage with a matching name started. A server has
# its own session, so only its environment identifies it.
kill_processes() {
  local pids
  while pids=$(grep -lszx "GPU_CHECK_STAGE=$outcome_directory/$1" /proc/[0-9]*/environ | cut -d/ -f3)
    [[ $pids ]]; do
    kill -KILL $pids 2>/dev/null
    sleep 0.1
  done
}

# compute_deadline FINAL_DEADLINE PERCENT: prints the deadline that is PERCENT of the way from now to
# FINAL_DEADLINE. Deadlines are in seconds after the script's start.
compute_deadline() {
  local elapsed=$((EPOCHSECONDS - start_time))
  echo $((elapsed + ($1 - elapsed) * $2 / 100))
}

# run_stage NAME DEADLINE COMMAND...: runs COMMAND until DEADLINE seconds after the script's start,
# and prefixes its output with NAME. Returns whether it passed.
run_stage() {
  local name=$1 stage_start_time=$EPOCHSECONDS timeout=$((start_time + $2 - EPOCHSECONDS))
  shift 2
  {
    # After SIGINT, pytest reports its failures so far, and a benchmark stops its server.
    GPU_CHECK_STAGE=$outcome_directory/$name \
      timeout --signal INT --kill-after 3 $((timeout > 0 ? timeout : 1)) "$@" </dev/null
    local status=$? seconds=$((EPOCHSECONDS - stage_start_time)) outcome=passed
    ((status == 0)) || outcome="FAILED with status $status"
    ((status == 0 || seconds < timeout)) || outcome="TIMED OUT"
    kill_processes "$name"
    echo "$outcome after $seconds s" | tee "$outcome_directory/$name"
  } 2>&1 | sed --unbuffered "s/^/[$name] /" &
  wait $! # Unlike a foreground command, this does not delay the handling of a signal.
  grep -qs ^passed "$outcome_directory/$name"
}

# print_summary NAME...: prints each stage's outcome. Returns whether all of them passed.
print_summary() {
  local name outcome status=0
  echo "== Summary, after $((EPOCHSECONDS - start_time)) s"
  for name; do
    outcome=$(cat "$outcome_directory/$name" 2>/dev/null) || outcome="NOT RUN"
    [[ $outcome == passed* ]] || status=1
    echo "$name: $outcome"
  done
  return $status
}

trap 'kill_processes ".*"; wait; rm -r "$outcome_directory"' EXIT
trap 'trap "" INT TERM; kill -TERM $(jobs -p) 2>/dev/null; exit 130' INT TERM
