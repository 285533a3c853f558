# Runs on each node of a job, and names the pods' steps that have a process there. Slurm's own list of steps cannot be
# trusted: with its step manager, the list is empty. step.sh marks each step's environment. grep's own mark comes last,
# and proves that the search was whole.
HPK_JOB_ID=$SLURM_JOB_ID.searched PATH=/usr/bin:/bin \
    grep -hszx "HPK_JOB_ID=$SLURM_JOB_ID\.[0-9a-z]*" /proc/[0-9]*/environ /proc/self/environ | {
    marks=
    while IFS= read -rd '' mark; do [[ "$marks " == *" ${mark#*=} "* ]] || marks+=" ${mark#*=}"; done
    echo "census$marks"
    [[ $marks == *.searched* ]]
}
