#!/bin/bash
# A whole cluster inside one Slurm job. From the checkout: sbatch examples/hpk-run.sbatch
#SBATCH --job-name=hpk-run
#SBATCH --nodes=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=4G
#SBATCH --time=5

exec hpk run -f "${1:-examples/job.yaml}"
