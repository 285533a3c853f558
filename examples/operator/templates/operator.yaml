apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}
rules:
  - {apiGroups: [example.hpk.io], resources: [factorings], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}}
subjects: [{kind: ServiceAccount, name: {{ .Release.Name }}}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  factoring.py: {{ .Files.Get "factoring.py" | toJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: {{ .Release.Name }}}}
  template:
    metadata:
      labels: {app: {{ .Release.Name }}}
      annotations: {revision: "{{ .Release.Revision }}"} # each upgrade makes a new certificate
    spec:
      serviceAccountName: {{ .Release.Name }}
      containers:
        - name: operator
          image: {{ .Values.image }}
          command: [kopf, run, --standalone, "--namespace={{ .Release.Namespace }}", /app/factoring.py]
          ports: [{name: webhook, containerPort: 9443}]
          readinessProbe: {tcpSocket: {port: webhook}, periodSeconds: 2}
          securityContext:
            runAsUser: 65534
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: [{name: app, mountPath: /app}, {name: tls, mountPath: /tls}]
      volumes:
        - {name: app, configMap: {name: {{ .Release.Name }}}}
        - {name: tls, secret: {secretName: {{ .Release.Name }}}}
