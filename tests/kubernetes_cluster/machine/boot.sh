#!/bin/bash
# A machine's first process. It reads one line of addresses, starts its programs, and ends with its input.
set -eu
read -r ADDRESS POD_SUBNET OTHER_ADDRESS OTHER_POD_SUBNET CONTROL_ADDRESS
export ADDRESS POD_SUBNET OTHER_ADDRESS OTHER_POD_SUBNET CONTROL_ADDRESS KUBECONFIG=/state/admin.kubeconfig
cd /state/machine

# A program that ends takes the machine with it, so that no test waits on half a cluster.
start() { { "$@" >"/state/$HOSTNAME-${1##*/}.log" 2>&1 || echo "$1 ended with status $?"; kill $$; } & }
retry() { until "$@" >/dev/null 2>&1; do sleep 0.3; done; }
is_schedulable() {
    local state='{.status.conditions[?(@.type=="Ready")].status}{.spec.taints}'
    [ "$(kubectl get node "$HOSTNAME" --output=jsonpath="$state")" = True ]
}

{
    . ./prepare.sh
    start containerd --config containerd.toml
    if [ "$ADDRESS" = "$CONTROL_ADDRESS" ]; then . ./control_plane.sh; else retry test -e /volumes/.api-ready; fi
    start kubelet --kubeconfig "$KUBECONFIG" --config /run/kubelet.yaml --node-ip "$ADDRESS"
    retry is_schedulable
    touch "/state/$HOSTNAME.ready"
} </dev/null &
booting=$!
# The input is read meanwhile, since it may end before the machine is up.
{ cat >/dev/null; kill $$; } <&0 &
wait $booting
wait
