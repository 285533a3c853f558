# One pod, which becomes one Slurm job of one CPU that lasts at most ten minutes.
#
#   kubectl apply -f examples/pod.yaml
#   kubectl logs -f hello
apiVersion: v1
kind: Pod
metadata:
  name: hello
  annotations:
    slurm-job.hpk.io/flags: --time=10 # any flags of sbatch
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.36
      command: [sh, -c, 'echo "Hello from the pod $(uname -n)"; exec sleep 120']
      resources:
        requests: {cpu: 1, memory: 64Mi}
