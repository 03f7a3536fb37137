apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  nprocPerNode: "2"
  pytorchReplicaSpecs:
    Master: &replica
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: pytorch
              command: [torchrun, job.py]
    Worker: *replica
