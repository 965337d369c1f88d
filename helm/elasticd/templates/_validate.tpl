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
{{- /* Helm removes the default of a key that has no value, which would make these 0 or false. */}}
{{- range list "minPods" "joinTimeoutSeconds" "maxKillsPerPod" "gracePeriodSeconds" "networkPolicy" }}
  {{- if kindIs "invalid" (index $.Values .) }}
    {{- fail (printf "`%s` has no value: give it one, or remove the line" .) }}
  {{- end }}
{{- end }}
{{- if lt (include "elasticd.maxPods" . | int) (int .Values.minPods) }}
  {{- fail "maxPods is less than minPods: change one of them" }}
{{- end }}
{{- $fixes := dict
  "containers" "put a sidecar in podSpec.initContainers, with restartPolicy: Always"
  "imagePullSecrets" "use the value imagePullSecrets"
  "restartPolicy" "remove it"
  "securityContext" "use the value podSecurityContext"
  "terminationGracePeriodSeconds" "use the value gracePeriodSeconds"
  "volumes" "use the value volumes"
}}
{{- range $key, $_ := .Values.podSpec }}
  {{- with get $fixes $key }}
    {{- fail (printf "the chart sets podSpec.%s itself: %s" $key .) }}
  {{- end }}
{{- end }}
{{- end }}

{{/*
`helm uninstall` returns while the pods are still saving. A new release would resume from an older
checkpoint, and keep them from committing theirs.
*/}}
{{- define "elasticd.checkForOldPods" -}}
{{- $labels := include "elasticd.labels" . | fromYaml }}
{{- range (lookup "v1" "Pod" .Release.Namespace "").items }}
  {{- $found := pick (.metadata.labels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" }}
  {{- if and (deepEqual $found $labels) (eq .status.phase "Running") }}
    {{- fail (printf "the pod %s of an earlier release is still running, and may be saving: install again once it has ended" .metadata.name) }}
  {{- end }}
{{- end }}
{{- end }}
