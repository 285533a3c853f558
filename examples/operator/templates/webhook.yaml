{{- $host := printf "%s.%s.svc" .Release.Name .Release.Namespace }}
{{- $certificate := genSelfSignedCert $host nil (list $host) 365 }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}
type: kubernetes.io/tls
data:
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  selector: {app: {{ .Release.Name }}}
  ports: [{port: 443, targetPort: webhook}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ $host }}
webhooks:
  - name: check.example.hpk.io
    admissionReviewVersions: [v1]
    sideEffects: None
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace }}}}
    rules: [{apiGroups: [example.hpk.io], apiVersions: [v1], resources: [factorings], operations: [CREATE]}]
    clientConfig:
      caBundle: {{ b64enc $certificate.Cert }}
      service: {namespace: {{ .Release.Namespace }}, name: {{ .Release.Name }}, path: /check}
