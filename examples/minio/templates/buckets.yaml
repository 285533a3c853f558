apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-buckets
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: mc
          image: {{ .Values.image }}
          command: [mc, --config-dir=/tmp/mc, mb, --ignore-existing]
          args:
            {{- range .Values.buckets }}
            - store/{{ . }}
            {{- end }}
          env:
            {{- include "minio.login" . | nindent 12 }}
            - name: MC_HOST_store
              value: http://$(MINIO_ROOT_USER):$(MINIO_ROOT_PASSWORD)@{{ .Release.Name }}:9000
