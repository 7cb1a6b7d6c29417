{{- if (.Values.networkPolicy).enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kubegate
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "kubegate.labels" . }}
spec:
  podSelector:
    matchLabels: {{ include "kubegate.labels" . }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 10250, protocol: TCP}]
      from: {{ toJson .Values.networkPolicy.webhookFrom }}
    - ports: [{port: 8443, protocol: TCP}, {port: 8080, protocol: TCP}]
{{- end }}
