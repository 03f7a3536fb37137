#!/bin/bash
# Gives each claim of the class `shared` a folder that both machines mount, and removes it once it is released.

# The API server ends a watch after a while. A new one begins with all that exists.
watch() { while true; do kubectl get "$1" --all-namespaces --watch --output=jsonpath="$2"'{"\n"}'; sleep 1; done; }

provide() {
    local namespace=$1 name=$2 uid=$3 size=$4 modes=$5
    # A claim is seen several times before it is bound.
    mkdir --mode=777 "/volumes/pvc-$uid" 2>/dev/null || return
    kubectl create --validate=false -f - <<END || rmdir "/volumes/pvc-$uid"
apiVersion: v1
kind: PersistentVolume
metadata: {name: pvc-$uid, annotations: {pv.kubernetes.io/provisioned-by: distlab.test/folders}}
spec:
  storageClassName: shared
  accessModes: $modes
  capacity: {storage: "$size"}
  persistentVolumeReclaimPolicy: Delete
  claimRef: {namespace: "$namespace", name: "$name", uid: "$uid"}
  hostPath: {path: /volumes/pvc-$uid, type: Directory}
END
}

claim='{.metadata.namespace} {.metadata.name} {.metadata.uid} {.spec.resources.requests.storage} {.spec.accessModes}'
watch persistentvolumeclaims "{.status.phase}/{.spec.storageClassName} $claim" |
    while read -r state namespace name uid size modes; do
        [ "$state" = Pending/shared ] && provide "$namespace" "$name" "$uid" "$size" "$modes"
    done &

watch persistentvolumes '{.status.phase} {.metadata.name}' | while read -r phase name; do
    if [ "$phase" = Released ] && [ -d "/volumes/$name" ]; then
        rm -rf "/volumes/${name:?}"
        kubectl delete persistentvolume "$name" --wait=false
    fi
done
