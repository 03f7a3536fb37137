# Starts what only the first machine runs.

start etcd --data-dir /run/etcd --logger zap --log-level warn
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$ADDRESS" \
    --service-cluster-ip-range 10.96.0.0/24 --authorization-mode RBAC --token-auth-file /state/tokens.csv \
    --tls-cert-file /state/cluster.crt --tls-private-key-file /state/cluster.key \
    --kubelet-client-certificate /state/cluster.crt --kubelet-client-key /state/cluster.key \
    --kubelet-preferred-address-types InternalIP --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file /state/cluster.crt --service-account-signing-key-file /state/cluster.key \
    --enable-admission-plugins OwnerReferencesPermissionEnforcement
retry kubectl get --raw /readyz
touch /volumes/.api-ready

# With an account each, the controllers also have a request rate each, as on other clusters.
start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --service-account-private-key-file /state/cluster.key --root-ca-file /state/cluster.crt \
    --use-service-account-credentials
start kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
start coredns -conf Corefile
kubectl create --validate=false -f storage_class.yaml
start ./provisioner.sh
