{{- define "elasticd.labels" -}}
app.kubernetes.io/name: elasticd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The name of every object but the Job. The rendezvous backend expects it. */}}
{{- define "elasticd.name" -}}
elasticd-{{ .Release.Name }}
{{- end }}

{{- define "elasticd.metadata" -}}
name: {{ include "elasticd.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "elasticd.labels" . | nindent 2 }}
{{- end }}

{{- define "elasticd.maxPods" -}}
{{- .Values.maxPods | default .Values.minPods | int }}
{{- end }}

{{- define "elasticd.validate" -}}
{{- if not .Values.image }}
  {{- fail "set `image` to an image that has elasticd, such as one built from its Dockerfile" }}
{{- end }}
{{- if not .Values.args }}
  {{- fail "set `args` to the script and its arguments, as in [train.py, --steps=100]" }}
{{- end }}
{{- range $index, $arg := .Values.args }}
  {{- if not (kindIs "string" $arg) }}
    {{- fail (printf "put quotes around args[%d]: YAML has read it as %s, not as text" $index (toJson $arg)) }}
  {{- end }}
{{- end }}
{{- if lt (include "elasticd.maxPods" . | int) (int .Values.minPods) }}
  {{- fail "maxPods is less than minPods: change one of them" }}
{{- end }}
{{- end }}

{{/*
The user's `podSpec`, with an affinity that avoids the machines that a job has labelled as bad.
A machine needs to match only one of the terms, so each term gets the condition.
*/}}
{{- define "elasticd.podSpec" -}}
{{- $spec := deepCopy .Values.podSpec }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := dig "affinity" "nodeAffinity" $required "nodeSelectorTerms" (list (dict)) $spec }}
{{- range $terms }}
  {{- $condition := dict "key" "elasticd/quarantined" "operator" "DoesNotExist" }}
  {{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $condition) }}
{{- end }}
{{- $affinity := dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms)) }}
{{- mergeOverwrite $spec (dict "affinity" $affinity) | toYaml }}
{{- end }}
