# Fails twice, then succeeds. Each attempt is a new Slurm job.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  name: retry
spec:
  entrypoint: flaky
  templates:
    - name: flaky
      retryStrategy: {limit: 3, retryPolicy: Always}
      container:
        image: busybox:1.36
        command: [sh, -c, "test {{retries}} = 2 || exit 7"]
