apiVersion: v1
kind: Service
metadata:
  name: trainers
spec:
  clusterIP: None
  selector:
    job-name: train
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
data:
  EPOCHS: "2"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: trainers
      restartPolicy: Never
      containers:
        # On a cluster this also needs an `image` with torch, and with this folder at /workspace.
        - name: trainer
          workingDir: /workspace
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.trainers
            - train.py
          env:
            - name: CHECKPOINT
              value: /checkpoints/last.pt
          envFrom:
            - configMapRef:
                name: settings
          volumeMounts:
            - name: checkpoints
              mountPath: /checkpoints
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: checkpoints
          persistentVolumeClaim:
            claimName: checkpoints
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: 1Gi
