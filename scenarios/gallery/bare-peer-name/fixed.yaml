apiVersion: v1
kind: Service
metadata:
  name: trainers
spec:
  clusterIP: None
  selector: {job-name: train}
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
        - name: trainer
          command: [python, job.py]
          env:
            - {name: MASTER_ADDR, value: train-0.trainers}
            - {name: MASTER_PORT, value: "29500"}
            - {name: WORLD_SIZE, value: "2"}
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
