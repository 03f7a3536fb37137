"""A real Kubernetes of two kubelets, each in a container, on a network with no route out."""

from kubernetes_cluster.cluster import Cluster, Namespace
from kubernetes_cluster.lifetime import running_cluster

__all__ = ["Cluster", "Namespace", "running_cluster"]
