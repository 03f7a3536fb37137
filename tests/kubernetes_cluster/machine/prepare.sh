# Makes the container fit for a kubelet. Nothing here reaches beyond its own namespaces.

mount --make-rshared /
# The cgroup namespace is private, so these are the container's own subtrees.
for hierarchy in $(findmnt --list --noheadings --types cgroup,cgroup2 --output TARGET); do
    mount -o remount,bind,rw "$hierarchy"
done
# With cgroup v2, a group that has processes cannot hand controllers down.
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    mkdir /sys/fs/cgroup/machine
    for pid in $(</sys/fs/cgroup/cgroup.procs); do echo "$pid" >/sys/fs/cgroup/machine/cgroup.procs || true; done
fi

# Only the network's settings become writable. A kubelet insists on six that are the host's, so it sees private files.
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,rw /proc/sys/net
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id

# A kubelet counts these folders, so it offers eight CPUs whatever the host has. Pods mount a /sys of their own.
for folder in node cpu; do mount -t tmpfs none "/sys/devices/system/$folder"; done
mkdir /sys/devices/system/cpu/cpu{0..7}
echo 0-7 >/sys/devices/system/cpu/online

# No route out, and not the engine's resolver, which may pass a question on.
ip route flush exact 0.0.0.0/0
echo "nameserver 127.0.0.1" >/etc/resolv.conf
ip route add "$OTHER_POD_SUBNET" via "$OTHER_ADDRESS"

mkdir -p /etc/cni/net.d
sed "s|POD_SUBNET|$POD_SUBNET|" pods.conflist >/etc/cni/net.d/pods.conflist
sed "s|CONTROL_ADDRESS|$CONTROL_ADDRESS|" kubelet.yaml >/run/kubelet.yaml
