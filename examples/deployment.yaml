# Two web servers behind a Service. Each is a Slurm job, and is replaced when its job ends.
#
#   kubectl apply -f examples/deployment.yaml
#   kubectl exec deployment/web -- wget -qO- http://web
#   kubectl delete -f examples/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 2
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1.36
          command: [sh, -c, 'echo "Served by $(hostname)" >/tmp/index.html; exec httpd -f -p 8080 -h /tmp']
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 64Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  selector: {app: web}
  ports:
    - {port: 80, targetPort: http}
