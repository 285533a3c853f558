# Two steps write to one volume at the same time, and a third reads it. The volume goes with the workflow.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  name: shared-volume
spec:
  entrypoint: main
  volumeClaimTemplates:
    - metadata: {name: work}
      spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 1Gi}}}
  templates:
    - name: main
      steps:
        - - name: write
            template: shell
            arguments:
              parameters: [{name: script, value: "echo {{item}} >{{item}}.txt"}]
            withItems: [left, right]
        - - name: read
            template: shell
            arguments:
              parameters: [{name: script, value: "cat *.txt"}]
    - name: shell
      inputs:
        parameters: [{name: script}]
      container:
        image: busybox:1.36
        command: [sh, -c, "{{inputs.parameters.script}}"]
        workingDir: /work
        volumeMounts: [{name: work, mountPath: /work}]
