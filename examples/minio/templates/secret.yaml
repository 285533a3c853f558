{{- $kept := dig "data" "password" "" (lookup "v1" "Secret" .Release.Namespace .Release.Name) | b64dec }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}
data:
  user: {{ .Values.user | toString | b64enc }}
  password: {{ .Values.password | default $kept | default (randAlphaNum 32) | toString | b64enc }}
