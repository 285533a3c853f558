apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: notebooks
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 10Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: jupyter
spec:
  selector: {app: jupyter}
  ports: [{name: http, port: 8888, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jupyter
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: jupyter}}
  template:
    metadata:
      labels: {app: jupyter}
    spec:
      enableServiceLinks: false # the Service would set JUPYTER_PORT to a URL
      securityContext: {runAsUser: 1000, runAsGroup: 100, fsGroup: 100}
      containers:
        - name: lab
          image: quay.io/jupyter/base-notebook:python-3.11
          args: [jupyter, lab, --ip=0.0.0.0, --no-browser]
          workingDir: /home/jovyan/work
          env:
            - {name: JUPYTER_TOKEN, valueFrom: {secretKeyRef: {name: jupyter, key: token}}}
          ports: [{name: http, containerPort: 8888}]
          readinessProbe: {httpGet: {path: /api, port: http}, periodSeconds: 2}
          resources: {requests: {cpu: 1}, limits: {memory: 2Gi}}
          securityContext: {allowPrivilegeEscalation: false}
          volumeMounts: [{name: notebooks, mountPath: /home/jovyan/work}]
      volumes:
        - {name: notebooks, persistentVolumeClaim: {claimName: notebooks}}
