{{- define "minio.login" -}}
- name: MINIO_ROOT_USER
  valueFrom: {secretKeyRef: {name: {{ .Release.Name }}, key: user}}
- name: MINIO_ROOT_PASSWORD
  valueFrom: {secretKeyRef: {name: {{ .Release.Name }}, key: password}}
{{- end }}
