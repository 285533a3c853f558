# Holds an allocation in which pods run as steps. The lines above set $pool, its folder, and $patience.
trap '' USR2
(set -C; echo "$SLURM_JOB_ID" >"$pool/claim") || exit 75

# The kubelet ends an idle pool. If the kubelet is away, this does: it rewrites `used` whenever it starts steps.
seen=
while sleep "$patience"; do
    used=$(cat "$pool/used" 2>/dev/null)
    if [[ $used == "$seen" ]] && steps=$(timeout 60 squeue --steps --noheader --format=%i --jobs="$SLURM_JOB_ID"); then
        [[ $steps == *.[0-9]* ]] || break
    fi
    seen=$used
done
