# An `echo` step with a 32Mi limit. argoexec holds 6 MiB of anonymous memory. Expected: Succeeded.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: small-limit}
spec:
  entrypoint: step
  templates:
  - name: step
    container: {image: "busybox:1.36", command: [echo, hi], resources: {limits: {memory: 32Mi}}}
