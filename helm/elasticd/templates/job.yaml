{{- include "elasticd.validate" . }}
{{- $maxPods := include "elasticd.maxPods" . | int }}
{{- $pods := add $maxPods .Values.sparePods }}
{{- $gpus := dig "limits" "nvidia.com/gpu" 0 .Values.resources | int }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "elasticd.labels" . | fromYaml | mergeOverwrite (deepCopy .Values.jobLabels) | toYaml | nindent 4 }}
spec:
  suspend: {{ .Values.suspend }}
  # A pod's host name, RELEASE-INDEX, is its node name. Its replacement has the same one.
  completionMode: Indexed
  completions: {{ $pods }}
  parallelism: {{ $pods }}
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
    # The job has failed, or this pod cannot take part in it. A new pod would not help.
    - action: FailIndex
      onExitCodes: {containerName: elasticd, operator: In, values: [1, 2]}
  template:
    metadata:
      labels: {{- include "elasticd.labels" . | fromYaml | mergeOverwrite (deepCopy .Values.podLabels) | toYaml | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      {{- include "elasticd.podSpec" . | nindent 6 }}
      restartPolicy: Never
      terminationGracePeriodSeconds: {{ int .Values.gracePeriodSeconds }}
      serviceAccountName: {{ include "elasticd.name" . }}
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
        args: {{- toYaml .Values.args | nindent 8 }}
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
        {{- with .Values.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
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
        volumeMounts:
        - {name: elasticd-secret, mountPath: /etc/elasticd, readOnly: true}
        - {name: elasticd-home, mountPath: /var/lib/elasticd}
        - {name: elasticd-tmp, mountPath: /tmp}
        - {name: elasticd-shm, mountPath: /dev/shm}
        {{- if .Values.storage.claimName }}
        - {name: elasticd-storage, mountPath: {{ .Values.storage.mountPath | quote }}}
        {{- end }}
        {{- with .Values.volumeMounts }}
        {{- toYaml . | nindent 8 }}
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
      {{- if .Values.storage.claimName }}
      - name: elasticd-storage
        persistentVolumeClaim: {claimName: {{ .Values.storage.claimName | quote }}}
      {{- end }}
      {{- with .Values.volumes }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
