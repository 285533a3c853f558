apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ddp
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: ddp
spec:
  clusterIP: None
  selector: {job-name: ddp}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ddp
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      annotations:
        slurm-job.hpk.io/continue: "true"
        slurm-job.hpk.io/time: "3"    # minutes, so that the example meets its limit
    spec:
      subdomain: ddp
      restartPolicy: Never
      terminationGracePeriodSeconds: 20
      affinity:
        podAntiAffinity:              # one pod on each node
          requiredDuringSchedulingIgnoredDuringExecution:
          - topologyKey: kubernetes.io/hostname
            labelSelector: {matchLabels: {job-name: ddp}}
      containers:
      - name: main
        image: pytorch/pytorch:2.13.0
        command: [torchrun, --nnodes=2, --node-rank=$(JOB_COMPLETION_INDEX), --master-addr=ddp-0.ddp, /app/train.py]
        env:
        - {name: CHECKPOINT, value: /data/checkpoint.pt}
        - {name: STEPS, value: "800"}
        - {name: PAUSE, value: "0.3"}  # seconds for each step, which stand in for a real model's work
        resources:
          limits: {cpu: 1, memory: 2Gi}
        volumeMounts:
        - {name: app, mountPath: /app}
        - {name: data, mountPath: /data}
      volumes:
      - {name: app, configMap: {name: ddp}}
      - {name: data, persistentVolumeClaim: {claimName: ddp}}
