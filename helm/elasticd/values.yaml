# The image of the job. It must have elasticd on its PATH. Required.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# What follows `elasticd run`: any further flags, then the script and its arguments. Required.
# Every item is a string, so put quotes around numbers.
args: []
# These three are as in a container's spec. A variable replaces the chart's own of that name.
workingDir: ""
env: []
envFrom: []

# The job trains on minPods to maxPods pods, as many as the cluster can run.
minPods: 1
maxPods: 0 # 0 means the same as minPods
# Further pods, which wait to take the place of a lost one.
sparePods: 0
# The job fails if it has had fewer than minPods pods for this long.
joinTimeoutSeconds: 86400
# How often each pod may be killed, as for lack of memory, before it counts as failed.
# Deletions, evictions and preemptions do not count.
maxKillsPerPod: 20

# Each pod's requests and limits. Snapshots count towards the memory limit.
resources: {}
# 0 means one for each nvidia.com/gpu in the limits, or else one.
workersPerPod: 0

# The time in which a deleted pod must finish a step and save it.
gracePeriodSeconds: 300
# Set this with `helm upgrade` to save the job and free its machines, and unset it to resume.
suspend: false

# The volume for checkpoints. All pods write to it, so it must be ReadWriteMany.
storage:
  claimName: ""
  mountPath: /data
# A mount replaces the chart's own at that path, such as /dev/shm or /tmp.
volumes: []
volumeMounts: []

# A Secret whose key `secret` holds the job's secret. By default the chart generates one.
# Set this with `helm template` or Argo CD, which would generate another one each time.
existingSecret: ""

# Label a machine on which a hardware fault is found, so that no job of this chart uses it.
# This lets the job's pods change Node objects, so installing it needs cluster-wide rights.
labelBadNodes: false

# Let only the job's own pods connect to its workers, which have no authentication.
networkPolicy: true

# A PodMonitor and a PrometheusRule with elasticd's alerts. They need the Prometheus operator.
podMonitor:
  enabled: false
  interval: 15s
  # The labels by which your Prometheus selects both objects.
  labels: {}
  # The address at which you publish monitoring/runbook.md. The alerts link to it.
  runbookUrl: ""

# These defaults meet the `restricted` Pod Security Standard.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

jobLabels: {}
podLabels: {}
podAnnotations: {}
# Further fields of the pod's spec, such as nodeSelector, tolerations, affinity or priorityClassName.
# With serviceAccountName, the chart gives the job's rights to that account, and creates none.
podSpec: {}
