apiVersion: v2
name: hpk
description: Adds a Slurm cluster, reached by SSH, to this Kubernetes as a node
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
keywords: [slurm, hpc, virtual-kubelet]
