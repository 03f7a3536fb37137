# All that `--runtime kubernetes` needs, within one namespace. Bind it to the user or the service account.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: distlab
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, watch, deletecollection]
  # A WebSocket is opened with GET, and newer servers ask for `create` as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create]
  # To say why a pod does not start.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # A run's objects belong to a Job that starts no pod and expires by itself.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create]
