apiVersion: v1
kind: Service
metadata:
  name: dask-scheduler
spec:
  selector: {app: dask-scheduler}
  ports: [{name: comm, port: 8786, targetPort: comm}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dask-scheduler
spec:
  selector: {matchLabels: {app: dask-scheduler}}
  template:
    metadata:
      labels: {app: dask-scheduler}
    spec:
      enableServiceLinks: false # Dask reads every variable that starts with DASK_
      containers:
        - name: scheduler
          image: ghcr.io/dask/dask:2026.11.0
          args: [dask, scheduler, --no-dashboard]
          ports: [{name: comm, containerPort: 8786}, {name: http, containerPort: 8787}]
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dask-worker
spec:
  replicas: 1
  selector: {matchLabels: {app: dask-worker}}
  template:
    metadata:
      labels: {app: dask-worker}
    spec:
      enableServiceLinks: false
      containers:
        - name: worker
          image: ghcr.io/dask/dask:2026.11.0
          args: [dask, worker, "tcp://dask-scheduler:8786", "--name=$(POD)", --nthreads=1, --memory-limit=900MiB, --no-nanny]
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          resources: {requests: {cpu: 1}, limits: {memory: 1Gi}}
