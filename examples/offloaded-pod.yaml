# A pod for a cluster that a Slurm site has joined (docs/join.md). It runs at the site, as a Slurm job.
apiVersion: v1
kind: Pod
metadata:
  name: offloaded
spec:
  nodeSelector: {type: virtual-kubelet} # or kubernetes.io/hostname, to choose among sites
  tolerations:
    - {key: virtual-kubelet.io/provider, operator: Exists}
    # Without these two, and with no tolerationSeconds in them, a long break in the tunnel evicts the pod.
    - {key: node.kubernetes.io/unreachable, operator: Exists}
    - {key: node.kubernetes.io/not-ready, operator: Exists}
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.36
      command: [sh, -c, 'echo "Hello from the site"; exec sleep 1800']
