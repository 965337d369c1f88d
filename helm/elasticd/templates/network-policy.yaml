{{- if .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "elasticd.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "elasticd.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
  - from:
    - podSelector:
        matchLabels: {{- include "elasticd.labels" . | nindent 10 }}
  - ports:
    - port: 9617
{{- end }}
