"""What Kubernetes needs besides its own programs: a scheduler, a volume provisioner and an admission webhook.

They share one process, and keep their state in the API server, so every step may be repeated. The scheduler binds
each pod to hpk's Node whatever its size, since Slurm does the real scheduling. The provisioner gives each claim a
folder. bootstrap.py makes a cluster's first objects, and ingress.py runs Traefik once there is an Ingress.
Read scheduler.py next.
"""
