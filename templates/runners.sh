# Keeps a runner on each node of a job. It is a pool's batch script, or is started as a `guest` beside another job's.
# The lines above set $cluster, $pool (its folder), $patience, $runner (the command), $srun, and for a guest $nodes.
for signal in USR1 USR2; do trap : "$signal"; done

# On one node. Slurm ends a step with its first process, so this is what lets the pods outlive a runner.
attend() { # NODE first|other
    local folder=$pool/nodes/$1 child= failures=0 status stopping=
    mkdir -m 700 -- "$folder" 2>/dev/null
    for signal in HUP INT TERM; do trap 'stopping=yes; kill "$child" 2>/dev/null' "$signal"; done
    export HPK_RUNNERS_PID=$$
    while [[ -d $folder && ! $stopping ]]; do
        "${runner[@]}" "$cluster" "$patience" "$2" "$folder" >>"$folder/job.out" 2>&1 </dev/null &
        child=$!
        # A signal ends a wait early.
        while wait "$child"; status=$?; kill -0 "$child" 2>/dev/null; do :; done
        ((status == 0 || status == 70)) && return "$status"
        # A node on which no runner has ever worked will not do. The kubelet gets time to read why.
        if [[ ! -e $folder/report.json ]] && ((++failures == 5)); then
            tail -n 3 "$folder/job.out" >"$folder/refusal"
            sleep 120 & child=$!
            wait "$child"
            return 1
        fi
        [[ $stopping ]] || sleep 1
    done
    [[ $stopping ]] || return 0
    trap '' HUP INT TERM
    "${runner[@]}" "$cluster" 0 last "$folder"
    return 143
}

# Beside the first node. This is outside the job's process tree, since srun answers SIGTERM by killing its step.
reach() { # NODE first|other
    local said
    for name in "${!SLURM_@}" "${!SRUN_@}"; do # The job's own size must not shape its steps.
        [[ $name =~ ^SLURM_(JOB_ID|CONF.*|SACK_SOCKET|JWT)$ ]] || unset "$name"
    done
    until said=$("${srun[@]}" --nodelist="$1" bash "$pool/runners.sh" node "$@" 2>&1 </dev/null 3>&-); do
        exec 3>&-
        mkdir -m 700 -- "$pool/nodes/$1"
        echo "$said" >"$pool/nodes/$1/refusal" && sleep 20 && { [[ $nodes ]] || kill -0 "$HPK_POOL_PID"; } || break
    done
}

case $1 in
reach) reach "$2" "$3" ;;
node)
    attend "$2" "$3"
    (($? != 70)) || timeout 60 scancel "$SLURM_JOB_ID" # This is a pool that an earlier release has started.
    ;;
guest)
    place=first
    for node in "${nodes[@]}"; do
        setsid -f bash "$pool/runners.sh" reach "$node" "$place"
        place=other
    done
    ;;
*)
    [[ $1 == again ]] || (set -C; echo "$SLURM_JOB_ID" >"$pool/claim") || exit 75
    # bash exits if it cannot fork for 15 s, which would end the pool's pods. So it starts over, unless it means to end.
    trap 'exec "$BASH" "$0" again' EXIT
    if [[ $1 != again && $SLURM_JOB_NUM_NODES != 1 ]]; then
        exec 4< <(for node in $(timeout 60 scontrol show hostnames "$SLURM_JOB_NODELIST"); do
            [[ $node == "$SLURMD_NODENAME" ]] ||
                HPK_POOL_PID=$$ setsid -f bash "$pool/runners.sh" reach "$node" other 3>&1 &>/dev/null
        done)
    fi
    attend "$SLURMD_NODENAME" first
    status=$?
    trap - EXIT
    # The end of this script kills the other nodes' steps, whose pods may still be in their grace period.
    ((status != 143)) || read -r 2>/dev/null <&4
    exit $((status == 70 ? 0 : status))
    ;;
esac
