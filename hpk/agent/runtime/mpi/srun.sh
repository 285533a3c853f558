#!/bin/sh
# Stands in for srun in a container that runs once, so that its mpirun can start daemons on the job's other nodes.
# hpk's agent calls the real srun, and each task runs in a container like this one.
set -e
call=/.hpk/calls/$$.$(cat /proc/sys/kernel/random/uuid)
mkdir "$call"
trap 'rm -rf "$call"' EXIT
printf '%s\0' "$(pwd)" "$@" >"$call/arguments"
cat /proc/$$/environ >"$call/environment"
mkfifo "$call/out" "$call/err" "$call/status"
echo "${call##*/}" >/.hpk/requests
cat "$call/err" >&2 &
cat "$call/out"
wait
read -r status <"$call/status"
exit "$status"
