#!/bin/sh
# The init of a test machine, in new mount, PID and UTS namespaces. Usage: machine.sh DIR MOUNT=CGROUP...
# It hides all that a kubelet would change on the real machine.
set -eu
dir=$1
shift
mount --make-rprivate /
mount -t proc proc /proc
for pair; do mount --bind "${pair#*=}" "${pair%%=*}"; done
mount -t tmpfs run /run
for path in /var/lib /var/log; do
	mkdir -p "$dir$path"
	mount --bind "$dir$path" $path
done
for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
	copy=$dir/$(basename $name)
	cat /proc/sys/$name >"$copy"
	mount --bind "$copy" /proc/sys/$name
done
echo 'nameserver 127.0.0.1' >"$dir/resolv.conf"
mount --bind "$dir/resolv.conf" /etc/resolv.conf
mount --make-rshared /
echo up
sleep infinity &
wait
