apiVersion: v1
kind: Service
metadata:
  name: model-server
spec:
  selector: {app: model-server}
  ports: [{name: http, port: 80, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: model-server
spec:
  selector: {matchLabels: {app: model-server}}
  template:
    metadata:
      labels: {app: model-server}
    spec:
      initContainers:
        - name: train
          image: scikit-learn:example # any image with Python, scikit-learn, FastAPI and uvicorn
          command: [python, /app/train.py]
          volumeMounts: [{name: app, mountPath: /app}, {name: model, mountPath: /model}]
      containers:
        - name: server
          image: scikit-learn:example
          command: [uvicorn, --app-dir=/app, --host=0.0.0.0, "serve:app"]
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2}
          volumeMounts: [{name: app, mountPath: /app}, {name: model, mountPath: /model, readOnly: true}]
      volumes:
        - {name: app, configMap: {name: model-server}}
        - {name: model, emptyDir: {}}
