{{- include "elasticd.validate" . }}
{{- if .Release.IsInstall }}
  {{- include "elasticd.checkForOldPods" . }}
{{- end }}
{{- $own := include "elasticd.ownLists" . | fromYaml }}
{{- $maxPods := include "elasticd.maxPods" . | int }}
{{- $pods := add $maxPods .Values.sparePods }}
{{- $gpus := get ((.Values.resources).limits | default dict) "nvidia.com/gpu" | int }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "elasticd.jobName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "elasticd.labels" . | fromYaml | mergeOverwrite (.Values.jobLabels | default dict | deepCopy) | toYaml | nindent 4 }}
spec:
  suspend: {{ .Values.suspend }}
  completionMode: Indexed
  parallelism: {{ $pods }}
  # A Job fails, despite its successPolicy, once all its indexes have ended and one has failed.
  # The unused indexes prevent that, and the next of them takes the place of a failed one.
  completions: {{ eq $pods (int64 .Values.minPods) | ternary $pods (mul 2 $pods) }}
  # An agent exits with 0 only if the whole job has succeeded. Other pods may never have started.
  successPolicy:
    rules:
    - succeededCount: {{ int .Values.minPods }}
  backoffLimitPerIndex: {{ int .Values.maxKillsPerPod }}
  maxFailedIndexes: {{ sub $pods .Values.minPods }}
  podFailurePolicy:
    rules:
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
    # The agent was stopped, and the job can resume.
    - action: Ignore
      onExitCodes: {containerName: elasticd, operator: In, values: [75]}
    # The job has failed, or this pod cannot take part in it.
    - action: FailIndex
      onExitCodes: {containerName: elasticd, operator: In, values: [1, 2]}
  template:
    metadata:
      labels: {{- include "elasticd.labels" . | fromYaml | mergeOverwrite (.Values.podLabels | default dict | deepCopy) | toYaml | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      {{- include "elasticd.podSpec" . | nindent 6 }}
      restartPolicy: Never
      terminationGracePeriodSeconds: {{ int .Values.gracePeriodSeconds }}
      serviceAccountName: {{ include "elasticd.serviceAccount" . }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
      - name: elasticd
        image: {{ .Values.image | quote }}
        imagePullPolicy: {{ .Values.imagePullPolicy }}
        command:
        - elasticd
        - run
        - --rdzv-backend=kubernetes
        - --rdzv-id={{ .Release.Name }}
        - --node-name={{ include "elasticd.jobName" . }}-$(JOB_COMPLETION_INDEX)
        - --launch-id=$(JOB_UID)
        - --rdzv-conf=join_timeout={{ int .Values.joinTimeoutSeconds }}
        - --nnodes={{ int .Values.minPods }}:{{ $maxPods }}
        - --nproc-per-node={{ .Values.workersPerPod | default $gpus | default 1 | int }}
        - --secret-file=/etc/elasticd/secret
        - --grace-period={{ int .Values.gracePeriodSeconds }}
        - --metrics-addr=[$(POD_IP)]:9617
        {{- if .Values.labelBadNodes }}
        - --label-bad-node
        {{- end }}
        args: {{- include "elasticd.args" . | nindent 8 }}
        {{- with .Values.workingDir }}
        workingDir: {{ quote . }}
        {{- end }}
        env: {{- include "elasticd.mergeLists" (dict "own" $own.env "given" .Values.env "key" "name") | nindent 8 }}
        envFrom: {{- toYaml .Values.envFrom | nindent 10 }}
        # The kubelet stops no container during this hook. PID 1 would miss a SIGTERM that came
        # before Python had started, as it does if a pod is deleted while its image is pulled.
        lifecycle:
          postStart: {sleep: {seconds: 2}}
        ports:
        - {name: metrics, containerPort: 9617}
        # A failed probe destroys the pod's snapshots, so the limits allow for a very busy machine.
        startupProbe:
          httpGet: {path: /healthz, port: metrics}
          periodSeconds: 2
          timeoutSeconds: 10
          failureThreshold: 300
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
          periodSeconds: 20
          timeoutSeconds: 10
          failureThreshold: 6
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 5
          timeoutSeconds: 5
        terminationMessagePolicy: FallbackToLogsOnError
        resources: {{- toYaml .Values.resources | nindent 10 }}
        securityContext: {{- toYaml .Values.securityContext | nindent 10 }}
        volumeMounts: {{- include "elasticd.mergeLists" (dict "own" $own.volumeMounts "given" .Values.volumeMounts "key" "mountPath") | nindent 8 }}
      volumes: {{- include "elasticd.mergeLists" (dict "own" $own.volumes "given" .Values.volumes "key" "name") | nindent 6 }}
