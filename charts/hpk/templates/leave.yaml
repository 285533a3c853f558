{{- $name := print (include "hpk.name" .) "-leave" }}
# Uninstalling stops the tunnel, ends the jobs at the site and removes the Node. The site never gets this account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "hpk.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "hpk.name" . }}:leave
  labels: {{- include "hpk.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], resourceNames: [{{ include "hpk.node" . | quote }}], verbs: [get, delete]}
  - {apiGroups: [apps], resources: [deployments/scale], resourceNames: [{{ include "hpk.name" . }}], verbs: [get, patch]}
---
{{ include "hpk.binding" (dict "root" . "name" (print (include "hpk.name" .) ":leave") "account" $name) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "hpk.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 1
  template:
    metadata:
      labels:
        {{- include "hpk.labels" . | nindent 8 }}
        app.kubernetes.io/component: leave
    spec:
      restartPolicy: Never
      {{- include "hpk.pod" (list . "leave") | nindent 6 }}
