apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  pytorchReplicaSpecs:
    Master: &replica
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: pytorch
              command: [python, job.py]
    Worker: *replica
