#!/usr/bin/env bash
set +o errexit +o nounset
# Starts a pod's script in an allocation that other pods share. Usage: step.sh SCRIPT
export HPK_JOB_ID=${HPK_JOB_ID:-$SLURM_JOB_ID.$SLURM_STEP_ID}

# Pods overlap, so Slurm shows this one all the job's GPUs on the node. HPK_STEP_GPUS has the places of its own.
for name in ${HPK_STEP_GPUS:+CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL SLURM_STEP_GPUS SLURM_JOB_GPUS}; do
    [[ ${!name} ]] || continue
    IFS=, read -ra all <<<"${!name}"
    own=
    for place in $HPK_STEP_GPUS; do own+=,${all[place]}; done
    export "$name=${own#,}"
done

# A pod with ranks calls srun itself, and must see its own booking where this step's would be.
if [[ $HPK_STEP_RANKS ]]; then
    unset "${!SLURM_STEP@}" "${!SLURM_CPU_BIND@}" SLURM_{TASKS_PER_NODE,PROCID,LOCALID,GTIDS,MPI_TYPE,GRES}
    export SLURM_{NTASKS,NPROCS}=$HPK_STEP_RANKS SLURM_{NNODES,JOB_NUM_NODES}=$HPK_STEP_NODE_COUNT
    export SLURM_{NODELIST,JOB_NODELIST}=$HPK_STEP_NODES SLURM_OVERLAP=1
    export SLURM_HOSTFILE=${1%/*}/hosts SLURM_DISTRIBUTION=arbitrary
fi
exec bash "$1"
