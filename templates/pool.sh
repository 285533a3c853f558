# Holds an allocation in which pods run as steps. The lines above set $pool, its folder, $patience, the script $census,
# and $everywhere, which runs a command once on each node.
trap '' USR2
[[ $1 == again ]] || (set -C; echo "$SLURM_JOB_ID" >"$pool/claim") || exit 75
# bash exits if it cannot fork for 15 s, which would end the pool's pods. So it starts over, unless it means to end.
trap 'exec /bin/bash "$0" again' EXIT
end() { trap - EXIT; exit "$1"; }
for signal in HUP INT TERM; do trap "end 143" "$signal"; done

# The job's own size must not shape its steps.
for name in "${!SLURM_@}" "${!SRUN_@}"; do
    case $name in
    SLURM_JOB_ID | SLURM_JOB_NUM_NODES | SLURM_JOB_NODELIST | SLURM_CONF* | SLURM_SACK_SOCKET | SLURM_JWT) ;;
    *) unset "$name" ;;
    esac
done
everywhere+=(--{nodes,ntasks}="$SLURM_JOB_NUM_NODES")
[[ $SLURM_JOB_NUM_NODES != 1 ]] || everywhere=()

# Where the site lets only a job itself start steps, the kubelet leaves their commands here.
mkdir -p -m 700 -- "$pool/requests"
start_steps() {
    for request in "$pool"/requests/*; do
        [[ -f $request ]] || continue
        { command=$(<"$request") && rm -- "$request" && eval "$command"; } 2>/dev/null &
    done
}

is_empty() {
    local found
    found=$(timeout 60 "${everywhere[@]}" /bin/bash -c "$census") && [[ $found != *"$SLURM_JOB_ID".[0-9]* ]] &&
        [[ $(grep -c '^census .*searched' <<<"$found") == "$SLURM_JOB_NUM_NODES" ]]
}

# The kubelet ends an idle pool. If the kubelet is away, this does: it rewrites `used` while the pool has steps.
is_unused() {
    local before=$seen
    seen=$(cat "$pool/used" 2>/dev/null)
    [[ $seen == "$before" ]]
}

seen= due=$((SECONDS + patience))
exec {never}<> <(:)
while :; do
    read -rt 1 -u "$never" || (($? > 128)) || sleep 1 # The first is a sleep that starts no process.
    start_steps
    ((SECONDS >= due)) || continue
    is_unused && is_empty && is_unused && end 0
    due=$((SECONDS + patience))
done
