{{- define "hpk.node" -}}
{{ .Values.nodeName | default .Release.Name }}
{{- end }}

{{- /* Cluster-wide objects are named after the Node, so Helm refuses a second release that wants the same one. */}}
{{- define "hpk.name" -}}
hpk-{{ include "hpk.node" . | replace "." "-" | trunc 53 | trimSuffix "-" }}
{{- end }}

{{- define "hpk.labels" -}}
app.kubernetes.io/name: hpk
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- /* The spec of a pod that logs in to the site. Takes (list ROOT ACTION). */}}
{{- define "hpk.pod" -}}
{{- $ := index . 0 }}
{{- $action := index . 1 }}
{{- $values := pick $.Values "host" "port" "user" "hostKey" "command" "homeServices" "settings" }}
{{- $_ := set $values "nodeName" (include "hpk.node" $) }}
{{- $_ := set $values "jump" ($.Values.jump | default nil) -}}
serviceAccountName: {{ include "hpk.name" $ }}{{ if eq $action "leave" }}-leave{{ end }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
nodeSelector: {{ toJson $.Values.nodeSelector }}
tolerations: {{ toJson $.Values.tolerations }}
volumes:
  - name: key
    secret:
      secretName: {{ $.Values.sshKeySecret | quote }}
      defaultMode: 288 # 0440
      items: [{key: {{ $.Values.sshKeySecretKey | quote }}, path: ssh-privatekey}]
  - name: tmp
    emptyDir: {medium: Memory, sizeLimit: 16Mi}
containers:
  - name: {{ $action }}
    image: "{{ $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}"
    imagePullPolicy: {{ $.Values.image.pullPolicy }}
    command: [python3, -m, hpk.join.home, {{ $action }}]
    terminationMessagePolicy: FallbackToLogsOnError
    env:
      - name: VALUES
        value: {{ toJson $values | replace "$" "$$" | toJson }}
      - name: DEPLOYMENT
        value: {{ include "hpk.name" $ }}
      - name: POD_IP
        valueFrom: {fieldRef: {fieldPath: status.podIP}}
    volumeMounts:
      - {name: key, mountPath: /etc/hpk, readOnly: true}
      - {name: tmp, mountPath: /tmp}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    resources: {{ toJson $.Values.resources }}
    {{- if eq $action "tunnel" }}
    ports:
      - {name: kubelet, containerPort: 10250}
    readinessProbe: # the tunnel is up, and the kubelet answers at its far end
      exec: {command: [sh, -c, test -e /tmp/ready]}
      periodSeconds: 3
      timeoutSeconds: 5
    livenessProbe: # a site that is away is no reason to restart
      exec: {command: [sh, -c, 'test -n "$(find /tmp/alive -mmin -2)"']}
      initialDelaySeconds: 60
      periodSeconds: 30
      timeoutSeconds: 5
    {{- end }}
{{- end }}

{{- /* Binds an account to a role: in .namespace if that is given, and otherwise everywhere. */}}
{{- define "hpk.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if .namespace }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "hpk.labels" .root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind | default "ClusterRole" }}, name: {{ .role | default .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .account | default (include "hpk.name" .root) }}, namespace: {{ quote .root.Release.Namespace }}}
{{- end }}
