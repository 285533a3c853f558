# Runs until it is stopped. Both steps then get SIGTERM, their jobs end, and the exit handler runs.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  name: stop
spec:
  entrypoint: main
  onExit: clean-up
  templates:
    - name: main
      steps:
        - - name: work
            template: work
            arguments:
              parameters: [{name: ranks, value: "{{item}}"}]
            withItems: [1, 2]
    - name: work
      inputs:
        parameters: [{name: ranks}]
      metadata:
        annotations:
          slurm-job.hpk.io/flags: "--ntasks={{inputs.parameters.ranks}}"
      container:
        image: busybox:1.36
        command: [sh, -c, "trap 'echo stopping; exit 143' TERM; echo working; sleep 3600 & wait"]
    - name: clean-up
      container:
        image: busybox:1.36
        command: [echo, cleaned up]
