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

{{/* A pod's host name begins with the Job's name, and may have no dot. */}}
{{- define "elasticd.jobName" -}}
{{- .Release.Name | replace "." "-" }}
{{- end }}

{{- define "elasticd.serviceAccount" -}}
{{- (.Values.podSpec).serviceAccountName | default (include "elasticd.name" .) | quote }}
{{- end }}

{{/* Joins the lists `own` and `given`. A given item replaces an own one that has the same `key`. */}}
{{- define "elasticd.mergeLists" -}}
{{- $givenKeys := list }}
{{- range .given }}
  {{- $givenKeys = append $givenKeys (get . $.key | clean) }}
{{- end }}
{{- $kept := list }}
{{- range .own }}
  {{- if not (has (get . $.key | clean) $givenKeys) }}
    {{- $kept = append $kept . }}
  {{- end }}
{{- end }}
{{- concat $kept (.given | default list) | toYaml }}
{{- end }}

{{/* The user's `args`. An --rdzv-conf in them replaces the chart's, so it gets the chart's key. */}}
{{- define "elasticd.args" -}}
{{- $timeout := printf "join_timeout=%d," (int .Values.joinTimeoutSeconds) }}
{{- $args := list }}
{{- range $arg := .Values.args }}
  {{- if regexMatch "^--rdzv[-_]conf$" (last $args | default "") }}
    {{- $arg = print $timeout $arg }}
  {{- end }}
  {{- $args = append $args (regexReplaceAll "^--rdzv[-_]conf=" $arg (print "${0}" $timeout)) }}
{{- end }}
{{- toYaml $args }}
{{- end }}

{{/*
The user's `podSpec`, with an affinity that avoids the machines that a job has labelled as bad.
A machine needs to match only one of the terms, so each term gets the condition.
*/}}
{{- define "elasticd.podSpec" -}}
{{- $spec := omit (.Values.podSpec | default dict | deepCopy) "serviceAccountName" }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := (get (($spec.affinity).nodeAffinity | default dict) $required | default dict).nodeSelectorTerms | default (list (dict)) }}
{{- range $terms }}
  {{- $condition := dict "key" "elasticd/quarantined" "operator" "DoesNotExist" }}
  {{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $condition) }}
{{- end }}
{{- $affinity := dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms)) }}
{{- mergeOverwrite $spec (dict "affinity" $affinity) | toYaml }}
{{- end }}

{{/* The lists to which the user's `env`, `volumeMounts` and `volumes` are added. */}}
{{- define "elasticd.ownLists" -}}
env:
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
# A pod that starts after this Job's run has ended exits with the run's result.
- name: JOB_UID
  valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
- name: NODE_NAME
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
# The image's own home is read-only. torch needs a user name, which the image may not have.
- {name: HOME, value: /var/lib/elasticd}
- {name: USER, value: elasticd}
volumeMounts:
- {name: elasticd-secret, mountPath: /etc/elasticd, readOnly: true}
- {name: elasticd-home, mountPath: /var/lib/elasticd}
- {name: elasticd-tmp, mountPath: /tmp}
- {name: elasticd-shm, mountPath: /dev/shm}
{{- if (.Values.storage).claimName }}
- {name: elasticd-storage, mountPath: {{ .Values.storage.mountPath | default "/data" | quote }}}
{{- end }}
volumes:
- name: elasticd-secret
  secret:
    secretName: {{ .Values.existingSecret | default (include "elasticd.name" .) | quote }}
    items: [{key: secret, path: secret}]
    defaultMode: 288 # 0440
- {name: elasticd-home, emptyDir: {}}
- {name: elasticd-tmp, emptyDir: {}}
# NCCL and data loaders need more than a container's default of 64 MiB.
- {name: elasticd-shm, emptyDir: {medium: Memory}}
{{- with (.Values.storage).claimName }}
- name: elasticd-storage
  persistentVolumeClaim: {claimName: {{ quote . }}}
{{- end }}
{{- end }}
