# Argo's workflow controller, for the namespace that it is applied to. It needs Argo's CRDs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: argo
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: argo
rules:
  - {apiGroups: [argoproj.io], resources: ["*"], verbs: ["*"]}
  - {apiGroups: [""], resources: [pods, pods/exec, persistentvolumeclaims, configmaps], verbs: ["*"]}
  - {apiGroups: [""], resources: [secrets, serviceaccounts], verbs: [get, list]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [create, get, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: argo
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: argo}
subjects: [{kind: ServiceAccount, name: argo}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: argo-executor
rules:
  - {apiGroups: [argoproj.io], resources: [workflowtaskresults], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: argo-executor
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: argo-executor}
subjects: [{kind: ServiceAccount, name: default}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: workflow-controller-configmap
data:
  # Without a limit, each executor container would add slurm.memory to its job.
  executor: |
    resources: {limits: {memory: 256Mi}}
  # As ../minio installs it under the name "minio".
  artifactRepository: |
    s3:
      endpoint: minio:9000
      insecure: true
      bucket: artifacts
      accessKeySecret: {name: minio, key: user}
      secretKeySecret: {name: minio, key: password}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: workflow-controller
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: workflow-controller}}
  template:
    metadata:
      labels: {app: workflow-controller}
    spec:
      serviceAccountName: argo
      containers:
        - name: workflow-controller
          image: quay.io/argoproj/workflow-controller:v4.1.2
          args: [--namespaced, --executor-image=quay.io/argoproj/argoexec:v4.1.2]
          env:
            - {name: LEADER_ELECTION_DISABLE, value: "true"}
            - {name: DEFAULT_REQUEUE_TIME, value: 2s}
          readinessProbe: {httpGet: {path: /healthz, port: 6060}, periodSeconds: 5}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
