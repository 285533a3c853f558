# One MPI step for each number of ranks. Each is one Slurm job, and rank 0's output is the step's result.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  name: sweep
spec:
  entrypoint: sweep
  arguments:
    parameters: [{name: image, value: "openmpi:debian"}]
  templates:
    - name: sweep
      steps:
        - - name: sum
            template: mpi
            arguments:
              parameters: [{name: cpus, value: "{{item}}"}]
            withItems: [1, 2, 4]
        - - name: report
            template: report
            arguments:
              parameters: [{name: results, value: "{{steps.sum.outputs.result}}"}]
    - name: mpi
      inputs:
        parameters: [{name: cpus}]
      metadata:
        annotations:
          slurm-job.hpk.io/flags: "--ntasks={{inputs.parameters.cpus}}"
      container:
        image: "{{workflow.parameters.image}}"
        command: [sh, -ec]
        args: # Argo gathers results only if they are JSON, hence the quotes
          - mpi-sum 1000 >/tmp/result; printf '"%s"\n' "$(cat /tmp/result)"
        resources: {limits: {memory: 256Mi}}
      outputs:
        artifacts: [{name: result, path: /tmp/result}]
    - name: report
      inputs:
        parameters: [{name: results}]
      container:
        image: busybox:1.36
        command: [echo, "{{inputs.parameters.results}}"]
