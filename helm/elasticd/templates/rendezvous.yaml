# The agents keep the cluster state and the leader's lease in these two objects. The chart creates
# them empty, so that the pods need no right to create objects, and an upgrade leaves them alone.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "elasticd.metadata" . | nindent 2 }}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {{- include "elasticd.metadata" . | nindent 2 }}
