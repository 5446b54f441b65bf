#!/bin/sh
# What the launcher runs on a TPU worker. gcloud repeats a command when a connection drops, so each action
# here is safe to repeat. The job's files are in ~/.edtrainer/job, and it runs in ~/.edtrainer/work.
set -eu
home=$HOME/.edtrainer
job=$home/job

# The supervisor holds this lock for as long as it lives, which no reboot or reused pid can fake.
is_running() {
  ! flock --nonblock --shared "$home/lock" true
}

report() {
  if is_running; then
    state=running
  elif [ -e "$job/status" ]; then
    state=$(cat "$job/status")
    if [ "$state" != 0 ] && [ -e "$job/stopped" ]; then state=$(cat "$job/stopped"); fi
  elif [ -e "$job/started" ]; then
    state=lost
  else
    state=idle
  fi
  echo "edtrainer-state $(hostname) $state $(cat "$job/id")"
}

prepare() {
  mkdir -p "$home/work" "$home/cache"
  cd "$home/work"
  # What the last job was sent must not pass for this one's data. What it wrote stays.
  if [ -e "$home/sent" ]; then xargs -0 rm -f -- <"$home/sent"; fi
  (cd "$job/inputs" && find . -type f -print0) >"$home/sent"
  cp -R --link --remove-destination "$job/inputs/." .
  if [ -e "$job/image" ]; then
    image=$(cat "$job/image")
    case ${image%%/*} in
      *.pkg.dev | gcr.io | *.gcr.io) sudo gcloud auth configure-docker "${image%%/*}" --quiet ;;
    esac
    sudo docker pull --quiet "$image"
  else
    sh "$job/install.sh" --source "$job"/*.whl --extra tpu --python "$(cat "$job/python")" \
      --with "$(cat "$job/extras")" --constraints "$job/constraints.txt" --prefix "$home"
  fi
}

start() {
  if [ -e "$job/started" ]; then return; fi
  exec 9>"$home/lock"
  flock --wait 10 9
  touch "$job/started"
  setsid nohup sh "$job/worker.sh" supervise </dev/null >"$job/log" 2>&1 &
}

supervise() {
  # A shutdown signals every process. This one stays, to record how the job ended.
  trap : TERM
  cd "$home/work"
  status=0
  if [ -e "$job/image" ]; then
    sudo docker run --rm --init --name edtrainer --privileged --network host --ulimit memlock=-1 \
      --user "$(id -u):$(id -g)" --env-file "$job/environment" --volume "$home/work:/work" \
      --volume "$home/cache:/cache" "$(cat "$job/image")" "$@" 9>&- || status=$?
  else
    while IFS= read -r variable; do export "${variable?}"; done <"$job/environment"
    "$home/venv/bin/edtrainer" "$@" 9>&- &
    echo $! >"$job/pid"
    # A signal ends `wait` early; the job's own status comes once the job is gone.
    while status=0 && { wait $! || status=$?; } && kill -0 $! 2>/dev/null; do :; done
  fi
  rm -f "$job/environment"
  echo "$status" >"$job/status"
}

# Print the log's last lines and then its new ones, numbered, until the job ends or $1 seconds have passed.
follow() {
  touch "$job/log"
  number=$(($(wc -l <"$job/log") - 200))
  if [ "$number" -lt 0 ]; then number=0; fi
  flock --wait "$1" --shared "$home/lock" true &
  host=$(hostname)
  tail --lines "+$((number + 1))" --follow --sleep-interval 0.1 --pid $! "$job/log" |
    while IFS= read -r line || [ -n "$line" ]; do
      number=$((number + 1))
      printf 'edtrainer-log %s %s %s\n' "$host" "$number" "$line"
    done
  report
}

stop() {
  if is_running; then
    echo "$2" >"$job/stopped"
    if [ -e "$job/image" ]; then
      sudo docker kill --signal TERM edtrainer >/dev/null || true
    else
      kill -TERM "$(cat "$job/pid")" || true
    fi
    flock --wait "$1" --shared "$home/lock" true || true
  fi
  report
}

# Start keep_watch with these arguments, and say whether it could end the billing, and what the disk holds.
guard() {
  if [ -e "$job/writes-to-disk" ]; then touch "$home/holds-results"; fi
  disk=empty rights=denied
  if [ -e "$home/holds-results" ]; then disk=results; fi
  if is_first_worker && eval "$5" >/dev/null 2>&1; then rights=allowed; fi
  setsid nohup sh "$job/worker.sh" keep_watch "$@" </dev/null >"$job/guard.log" 2>&1 &
  echo "edtrainer-guard $rights $disk"
}

is_first_worker() {
  case $(hostname) in *-w-0) ;; *) return 1 ;; esac
}

# End the billing $1 seconds after the job has failed, or $2 seconds from now, giving it $3 seconds to save.
# It looks every $4 seconds. $6 is the command that deletes the TPU, and $7 the one for a disk with results.
keep_watch() {
  echo $$ >"$job/guard"
  busy=$(date +%s)
  deadline=$((busy + $2))
  while sleep "$4"; do
    # The next job brings a guard of its own.
    [ "$(cat "$job/guard")" = $$ ] || return 0
    now=$(date +%s) patience=$1
    case $(report | cut -d ' ' -f 3) in
      running | 0 | stopped) busy=$now ;;
      # It is being installed, or the launcher may start it again.
      idle | lost | 75) patience=$(($1 + 3600)) ;;
    esac
    if [ -n "$(find "$HOME" -maxdepth 1 -name edtrainer-job.tar -mmin -5)" ]; then busy=$now; fi
    if [ "$now" -ge "$deadline" ]; then
      stop "$3" expired
      # The other workers finish too, and a launcher that follows the job sees how it ended.
      sleep "$4" && sleep "$4"
      break
    fi
    if [ $((now - busy)) -gt "$patience" ]; then break; fi
  done
  if [ -e "$home/holds-results" ]; then release=$7; else release=$6; fi
  while is_first_worker && [ "$(cat "$job/guard")" = $$ ] && ! eval "$release"; do sleep 300; done
}

case $1 in
  report) report ;;
  prepare) prepare ;;
  start) start ;;
  supervise) eval "supervise $(cat "$job/arguments")" ;;
  follow) follow "$2" ;;
  stop) stop "$2" stopped ;;
  guard) shift && guard "$@" ;;
  keep_watch) shift && keep_watch "$@" ;;
esac
