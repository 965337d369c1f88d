{{- if (.Values.podMonitor).enabled }}
{{- $metadata := include "elasticd.metadata" . | fromYaml | mergeOverwrite (dict "labels" (.Values.podMonitor.labels | default dict | deepCopy)) }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "elasticd.labels" . | nindent 6 }}
  podMetricsEndpoints:
  - port: metrics
    interval: {{ .Values.podMonitor.interval | quote }}
---
{{- /* Each release installs the same rules, so each limits them to the scrape job of its PodMonitor. */}}
{{- $ownJob := printf `label_replace(vector(1), "job", "%s/%s", "", "")` .Release.Namespace $metadata.name }}
{{- $alerts := .Files.Get "alerts.yml" | fromYaml }}
{{- range $group := $alerts.groups }}
  {{- range $rule := $group.rules }}
    {{- $_ := set $rule "expr" (printf "(%s) and on (job) %s" $rule.expr $ownJob) }}
    {{- with $.Values.podMonitor.runbookUrl }}
      {{- $_ := set $rule.annotations "runbook_url" (replace "runbook.md" . $rule.annotations.runbook) }}
    {{- end }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $metadata | nindent 2 }}
spec: {{- toYaml $alerts | nindent 2 }}
{{- end }}
