# Four numbered tasks, two at a time. Each is a Slurm job.
#
#   kubectl apply -f examples/job.yaml
#   kubectl wait --for=condition=Complete job/squares
#   kubectl logs -l job-name=squares
apiVersion: batch/v1
kind: Job
metadata:
  name: squares
spec:
  completions: 4
  parallelism: 2
  completionMode: Indexed
  template:
    spec:
      restartPolicy: Never
      activeDeadlineSeconds: 300 # sets the Slurm job's time limit too
      containers:
        - name: main
          image: busybox:1.36
          command: [sh, -c, 'n=$JOB_COMPLETION_INDEX; echo "$n squared is $((n * n))"']
          resources:
            requests: {cpu: 1, memory: 64Mi}
