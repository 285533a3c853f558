{{- $name := include "hpk.name" . }}
{{- $node := include "hpk.node" . | quote }}
# The site gets this account's token.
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
  name: {{ $name }}
  labels: {{- include "hpk.labels" . | nindent 4 }}
rules:
  # Its own Node. RBAC cannot limit `create` to a name.
  - {apiGroups: [""], resources: [nodes], verbs: [create]}
  - {apiGroups: [""], resources: [nodes], resourceNames: [{{ $node }}], verbs: [get, patch]}
  - {apiGroups: [""], resources: [nodes/status], resourceNames: [{{ $node }}], verbs: [update]}
  # Its pods, and what their names, addresses and policies follow from.
  - {apiGroups: [""], resources: [pods, services, namespaces], verbs: [get, list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
  # How long a Job's pods may run, and how many replicas may move to their next Slurm jobs at once.
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  # Who calls the kubelet's port.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [get]}
---
{{ include "hpk.binding" (dict "root" . "name" $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: kube-node-lease
  labels: {{- include "hpk.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $node }}], verbs: [patch]}
---
{{ include "hpk.binding" (dict "root" . "name" $name "namespace" "kube-node-lease" "kind" "Role") }}
---
# What running a pod takes. It is granted only in the namespaces that the values name, if they name any.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:pods
  labels: {{- include "hpk.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [update]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [""], resources: [configmaps, secrets], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
  # What tells the size of a gang.
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [get]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get]}
  - {apiGroups: [kubeflow.org], resources: [mpijobs, pytorchjobs, tfjobs, xgboostjobs, paddlejobs, jaxjobs], verbs: [get]}
  - {apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io], resources: [podgroups], verbs: [get]}
{{- range .Values.namespaces | default (list "") }}
---
{{ include "hpk.binding" (dict "root" $ "name" (print $name ":pods") "namespace" .) }}
{{- end }}
