set -e
export TRACKER_PROJECT=demo
first=$(awk 'NR == 1 {print $1}' "$HOSTFILE")
world="MASTER_ADDR=$first MASTER_PORT=29500 WORLD_SIZE=$(wc -l <"$HOSTFILE")"

env $world RANK=0 python job.py &
rank=1
for host in $(awk 'NR > 1 {print $1}' "$HOSTFILE"); do
    ssh "$host" "cd '$PWD' && $world RANK=$rank python job.py" &
    rank=$((rank + 1))
done
for _ in $(seq $rank); do wait -n; done
