{{- if not .Values.existingSecret }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "elasticd.name" .) }}
apiVersion: v1
kind: Secret
metadata: {{- include "elasticd.metadata" . | nindent 2 }}
data:
  # An upgrade keeps the secret, or else new pods could not join the running ones.
  secret: {{ dig "data" "secret" (randAlphaNum 64 | b64enc) $installed | quote }}
{{- end }}
