"""A real Kubernetes of two kubelets, each in a container, on a network with no route out."""

from kubernetes_cluster.cluster import Cluster, Namespace
from kubernetes_cluster.lifetime import CLOCK_OFFSETS, running_cluster
from kubernetes_cluster.programs import install

__all__ = ["CLOCK_OFFSETS", "Cluster", "Namespace", "install", "running_cluster"]
