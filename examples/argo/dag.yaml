# A diamond. A parameter and an artifact go from step to step, the artifact through MinIO.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  name: dag
spec:
  entrypoint: dag
  templates:
    - name: dag
      dag:
        tasks:
          - {name: numbers, template: numbers}
          - name: odd
            template: add
            depends: numbers
            arguments:
              parameters: [{name: remainder, value: "1"}]
              artifacts: [{name: numbers, from: "{{tasks.numbers.outputs.artifacts.numbers}}"}]
          - name: even
            template: add
            depends: numbers
            arguments:
              parameters: [{name: remainder, value: "0"}]
              artifacts: [{name: numbers, from: "{{tasks.numbers.outputs.artifacts.numbers}}"}]
          - name: total
            template: total
            depends: odd && even
            arguments:
              parameters:
                - {name: sum, value: "{{tasks.odd.outputs.parameters.sum}} + {{tasks.even.outputs.parameters.sum}}"}
    - name: numbers
      container:
        image: busybox:1.36
        command: [sh, -c, "seq 100 >/tmp/numbers"]
      outputs:
        artifacts: [{name: numbers, path: /tmp/numbers}]
    - name: add
      inputs:
        parameters: [{name: remainder}]
        artifacts: [{name: numbers, path: /in/numbers}]
      script:
        image: busybox:1.36
        command: [sh]
        source: awk '$1 % 2 == {{inputs.parameters.remainder}} {sum += $1} END {print sum}' /in/numbers >/tmp/sum
      outputs:
        parameters: [{name: sum, valueFrom: {path: /tmp/sum}}]
    - name: total
      inputs:
        parameters: [{name: sum}]
      container:
        image: busybox:1.36
        command: [sh, -c, "echo $(( {{inputs.parameters.sum}} )) | tee /tmp/total"]
      outputs:
        parameters: [{name: total, globalName: total, valueFrom: {path: /tmp/total}}]
