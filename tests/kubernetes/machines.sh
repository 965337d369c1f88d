#!/bin/bash
# Runs as PID 1 of the cluster's namespaces, in its directory. Starts containerd and a kubelet for
# each machine in the arguments, and exits when its input closes, which kills every pod.
set -eu

start_machine() {
  cd "$1"
  for directory in /run /var/lib /var/log; do
    mount -t tmpfs tmpfs "$directory"
  done
  mkdir -p logs /var/log/pods
  mount --bind logs /var/log/pods
  mount --make-rshared /
  containerd --config containerd.toml &> containerd.log &
  until ctr --namespace k8s.io images import ../images.tar &> import.log; do sleep 0.2; done
  until [ -s ../certificates/apiserver.crt ]; do sleep 0.2; done
  exec kubelet --config kubelet.json --kubeconfig ../kubeconfig --hostname-override "$1" \
    --node-ip "$2" &> kubelet.log
}
export -f start_machine

# The kubelet insists on these values. It gets copies, and cannot change the host's own.
for group in kernel vm; do
  mount --bind --read-only /proc/sys/$group /proc/sys/$group
done
for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1; do
  copy=$(mktemp -p .)
  echo "${setting#*=}" > "$copy"
  mount --bind "$copy" "/proc/sys/${setting%=*}"
done

# Mounted again, the cgroup hierarchies show only the cluster's own part.
mounts=$(awk '$3 == "cgroup" { print $2, $4 }' /proc/mounts)
umount --recursive /sys/fs/cgroup
mount -t tmpfs tmpfs /sys/fs/cgroup
while read -r path options; do
  mkdir "$path"
  mount -t cgroup -o "$options" cgroup "$path"
  for machine in "$@"; do
    mkdir "$path/${machine%=*}"
  done
done <<< "$mounts"

echo 1 > /proc/sys/net/ipv4/ip_forward
ip link set lo up
ip address add "$SERVICE_IP" dev lo
for machine in "$@"; do
  ip address add "${machine#*=}" dev lo
  unshare --mount bash -euc 'start_machine "$@"' machine "${machine%=*}" "${machine#*=}" &
done
echo ready
read -r _ || true
