# The DPO trainer as a TrainJob of 2 pods, for Kubeflow Trainer 2.x, whose jobs have a fixed size.
# Trainer gives the size, the ranks and the master's address in PET_* variables, as it does for
# torchrun. docs/how-to/kubernetes.md says how to create the Secret and the volume.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: elasticd
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
      - name: node
        template:
          metadata:
            labels:
              trainer.kubeflow.org/trainjob-ancestor-step: trainer
          spec:
            backoffLimit: 20
            template:
              spec:
                restartPolicy: OnFailure
                terminationGracePeriodSeconds: 300
                securityContext:
                  fsGroup: 65532
                containers:
                - name: node
                  image: example.com/elasticd:latest
                  volumeMounts:
                  - {name: secret, mountPath: /etc/elasticd, readOnly: true}
                  - {name: data, mountPath: /data}
                  - {name: shm, mountPath: /dev/shm}
                volumes:
                - name: secret
                  secret: {secretName: elasticd, defaultMode: 0440}
                - name: data
                  persistentVolumeClaim: {claimName: training}
                - name: shm
                  emptyDir: {medium: Memory}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: dpo
spec:
  runtimeRef:
    name: elasticd
    kind: TrainingRuntime
  trainer:
    numNodes: 2
    numProcPerNode: 1
    command:
    - elasticd
    - run
    - --secret-file=/etc/elasticd/secret
    - --grace-period=300
    args:
    - --module
    - elasticd.trainer.dpo
    - --model=tiny
    - --data_dir=/data/pairs
    - --train_filename=train.jsonl
    - --out_dir=/data/runs/dpo
    - --max_iters=20
