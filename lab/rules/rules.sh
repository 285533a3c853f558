# The kinds of rule that real centres have, as lab/lab plays them. It sources this file.
# A rule is a line of slurm.conf, a part of job_submit.lua or cli_filter.lua, a part of the wrapper, or a change to a node.

RULES='
account            a job must name an account; alice has "physics"
two-accounts       so too, but alice has "physics" and "biology"
exported-account   so too; the shell exports SBATCH_ACCOUNT, and nothing lists the accounts
constraint         a job must have --constraint=cpu (n1) or --constraint=gpu (the other nodes)
short-time         a filter allows 2 hours, and the partition 4
short-qos          the default QOS allows 30 minutes, and the refusal does not name the time
node-count         a job must have --nodes
no-mem             a cli_filter refuses --mem and --mem-per-cpu
mem-per-cpu        only --mem-per-cpu is taken
real-memory-1      nodes have RealMemory=1
gpus-flag          GPUs are asked for with --gpus, not with --gres
no-gpu-flags       sbatch refuses --gres and --gpus, on stdout; it implies whole-nodes
unlisted-gpus      so too, and Slurm knows no GPUs; the partition gpu-a100 has them
banner             sbatch prints a banner with numbers in it
whole-nodes        each job gets whole nodes
serial-default     the default partition has one node (n1) of 4 CPUs, without GPUs
private-partitions PrivateData=partitions
clusters           the shell exports SLURM_CLUSTERS, and a command without a cluster reaches another one
step-manager       squeue --steps lists nothing
no-sbatch-on-nodes compute nodes refuse sbatch
no-srun-jobid      outside a job, srun refuses --jobid
login-limits       the login shell has ulimit -v of 8 GiB and -t of 20 minutes; carol has 300 tasks too
small-home         all homes together have 10 GB
apptainer-bind     the shell exports APPTAINER_BIND, as an MPI module does
no-userns          compute nodes have no user namespaces
apparmor           so too, and they show the sysctl of Ubuntu 24.04
site-apptainer     compute nodes have a setuid Apptainer on PATH
noexec-tmp         /tmp is noexec
no-xattrs          /tmp is in memory, and has no user xattrs
setgid-scratch     TMPDIR is a setgid folder of a project
subuid             alice has 65536 subordinate uids and gids, as for Podman
udp-resolver       the resolver answers on UDP only, and knows files.site.example
'

has() { # RULE...; true if the lab has one of them
    local rule
    for rule; do grep -qx -- "$rule" "$dir/etc/rules" && return; done
    return 1
}

# Prints the lines of slurm.conf for nodes, partitions and plugins.
rules_conf() { # NODES
    local memory=16000 first=CPUs=32 rest=CPUs=32 gpus=Gres=gpu:test:2 sharing= default=Default=YES
    has real-memory-1 && memory=1 && printf '%s\n' SelectTypeParameters=CR_Core DefMemPerCPU=0
    has whole-nodes no-gpu-flags unlisted-gpus && sharing=OverSubscribe=EXCLUSIVE
    has serial-default && first=CPUs=4 default=
    has constraint && first+=' Features=cpu' rest+=' Features=gpu'
    has unlisted-gpus || rest+=" $gpus"
    has unlisted-gpus serial-default constraint || first+=" $gpus"
    echo "NodeName=n1 $first RealMemory=$memory"
    (($1 == 1)) || echo "NodeName=n[2-$1] $rest RealMemory=$memory"
    if has unlisted-gpus; then
        echo "PartitionName=main Nodes=n1 $default MaxTime=4:00:00 $sharing"
        echo "PartitionName=gpu-a100 Nodes=n[2-$1] MaxTime=4:00:00 $sharing"
    else
        echo "PartitionName=main Nodes=ALL $default MaxTime=4:00:00 $sharing"
    fi
    echo "PartitionName=debug Nodes=ALL MaxTime=5:00 $sharing"
    has serial-default && echo "PartitionName=serial Nodes=n1 Default=YES MaxTime=4:00:00"
    has private-partitions && echo PrivateData=partitions
    has no-mem && echo CliFilterPlugins=lua
    has {,two-,exported-}account{,s} constraint short-{time,qos} mem-per-cpu gpus-flag && echo JobSubmitPlugins=lua
    return 0
}

# Writes the lab's own files for the rules that HPK_LAB_RULES names.
rules_configure() { # NODES
    local rule file program
    for rule in ${HPK_LAB_RULES:-}; do
        grep -q -- "^$rule " <<<"$RULES" || die "there is no rule '$rule'; see lab rules"
        echo "$rule"
    done >"$dir/etc/rules"
    for file in job_submit.lua cli_filter.lua; do
        { echo "local has = {$(sed 's/.*/["&"] = true,/' "$dir/etc/rules")}"; cat "$checkout/lab/rules/$file"; } >"$dir/etc/$file"
    done
    mkdir "$dir/etc/bin"
    if has account two-accounts node-count no-gpu-flags unlisted-gpus banner clusters step-manager no-s{batch-on-nodes,run-jobid}; then
        for program in sbatch srun squeue sinfo scancel scontrol sacct sacctmgr; do
            install "$checkout/lab/rules/wrapper" "$dir/etc/bin/$program"
        done
    fi
    has site-apptainer && ln -s /run/apptainer "$dir/etc/bin/singularity"
    has serial-default constraint && sed -i "s/^/NodeName=n[2-$1] /" "$dir/etc/gres.conf"
    has unlisted-gpus && : >"$dir/etc/gres.conf"
    has udp-resolver && echo "nameserver $(address login)" >"$dir/etc/resolv.conf"
    has small-home && mount -t tmpfs -o size=10G,mode=755 homes "$dir/home"
    {
        has exported-account && echo SBATCH_ACCOUNT=physics
        has clusters && echo SLURM_CLUSTERS=lab
        has apptainer-bind && echo APPTAINER_BIND=/opt/cray,/var/spool/slurmd
        has setgid-scratch && echo TMPDIR=/run/scratch
        true
    } >"$dir/etc/exports"
}

# Runs as root on a node, once its daemons have started.
rules_boot() { # NODE
    [[ -z $(ls "$dir/etc/bin") ]] || mount --bind "$dir/etc/bin" /usr/local/bin
    has no-xattrs && mount -t ramfs -o mode=1777 tmp /tmp
    has noexec-tmp && mount -o remount,bind,noexec /tmp
    if has setgid-scratch; then
        { cat /etc/group; echo "project:x:4321:$(IFS=,; echo "${users[*]}")"; } >/run/group
        mount --bind /run/group /etc/group
        install -d -g 4321 -m 2770 /run/scratch
    fi
    if has subuid; then
        echo alice:100000:65536 >/run/subids
        for file in /etc/sub{u,g}id; do mount --bind /run/subids "$file"; done
    fi
    if [[ $1 == login ]] && has udp-resolver; then python3 "/opt/hpk/checkout/lab/rules/resolver.py" "$(address login)" & fi
    [[ $1 == n* ]] || return 0
    has unlisted-gpus && [[ $1 != n1 ]] && mknod -m 666 /dev/nvidiactl c 1 3 && mknod -m 666 /dev/nvidia0 c 1 3
    if has site-apptainer; then
        source /opt/hpk/checkout/lab/rules/site-apptainer </dev/null
        ln -s "$tools/bin/squashfuse_ll" "$prefix/libexec/apptainer/bin"
    fi
    if has no-userns apparmor; then
        retry test -s /run/slurmd.pid
        python3 /opt/hpk/checkout/tests/e2e/runtime/no_user_namespaces.py
    fi
    if has apparmor; then # The real sysctls belong to the whole machine, so the node gets a folder of links to them.
        mkdir /run/sysctls
        mount --bind /proc/sys/kernel /run/sysctls
        mount -t tmpfs -o mode=755 sysctls /proc/sys/kernel
        echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns
        cp -rsn /run/sysctls/* /proc/sys/kernel 2>/dev/null || true
    fi
    return 0
}

# Prints the words that come before a user's command: what the site's profile exports, and its limits.
rules_shell() { # NODE USER
    [[ $2 != root && -e $dir/etc/exports ]] || return 0
    cat "$dir/etc/exports"
    if [[ $1 == login* ]] && has login-limits; then
        printf '%s\n' prlimit --as=$((8 << 30)) --cpu=1200
        # The kernel counts a user's tasks in all labs together, so only a user whom no other test has gets this limit.
        [[ $2 != carol ]] || echo --nproc=300
    fi
}
