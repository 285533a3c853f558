# `main` depends on `prepare`. Expected: no rank of main starts before prepare has ended.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: ranks-in-container-set}
spec:
  entrypoint: set
  volumes: [{name: work, emptyDir: {}}]
  templates:
  - name: set
    metadata:
      annotations: {slurm-job.hpk.io/flags: --ntasks=2}
    containerSet:
      volumeMounts: [{name: work, mountPath: /data}]
      containers:
      - {name: prepare, image: "busybox:1.36", command: [sh, -c, "sleep 25; echo ready >/data/input"]}
      - {name: main, image: "busybox:1.36", dependencies: [prepare], command: [cat, /data/input]}
