# The DPO trainer as an elastic PyTorchJob of 2 to 3 pods, for Kubeflow's Training Operator 1.x.
# The operator gives the size and the rendezvous in PET_* variables, as it does for torchrun.
# docs/how-to/kubernetes.md says how to create the Secret and the volume.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: dpo
spec:
  elasticPolicy:
    rdzvBackend: c10d
    rdzvId: dpo
    minReplicas: 2
    maxReplicas: 3
  runPolicy:
    backoffLimit: 20
  pytorchReplicaSpecs:
    Worker:
      replicas: 3
      # With ExitCode, the status 75 of a stopped agent would fail the job.
      restartPolicy: OnFailure
      template:
        spec:
          terminationGracePeriodSeconds: 300
          securityContext:
            fsGroup: 65532
          containers:
          - name: pytorch
            image: example.com/elasticd:latest
            command:
            - elasticd
            - run
            - --nproc-per-node=1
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
