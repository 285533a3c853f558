apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "hpk.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "hpk.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate} # two pods would take the tunnel from each other
  selector:
    matchLabels:
      {{- include "hpk.labels" . | nindent 6 }}
      app.kubernetes.io/component: tunnel
  template:
    metadata:
      labels:
        {{- include "hpk.labels" . | nindent 8 }}
        app.kubernetes.io/component: tunnel
    spec:
      {{- include "hpk.pod" (list . "tunnel") | nindent 6 }}
