#!/bin/bash
# Builds the conformance suite into .tools/conformance/bin, and the layers of its stand-in images into layers/ beside that.
set -euo pipefail
umask 022
cd "$(dirname "$0")/../.."
export CGO_ENABLED=0
work=$PWD/.tools/conformance
bin=$work/bin trees=$work/trees

suite() { go -C tests/conformance/suite "$@"; }

programs() {
	suite build -trimpath -ldflags '-s -w' -o "$bin/" tool
	local stamp=k8s.io/component-base/version version
	version=$(suite list -m -f '{{.Version}}' k8s.io/kubernetes)
	suite test -c -vet=off -trimpath -o "$bin/e2e.test" \
		-ldflags "-s -w -X $stamp.gitVersion=$version -X $stamp.gitMajor=1 -X $stamp.gitMinor=$(cut -d. -f2 <<<"$version")" k8s.io/kubernetes/test/e2e
	go build -trimpath -ldflags '-s -w' -o "$bin/pause" ./image/node/pause
}

# debian TREE PACKAGE... unpacks packages and all that they need. Their scripts do not run.
debian() {
	local tree=$trees/$1 dir
	shift
	DEPENDENCIES=1 image/build.sh unpack "$tree" "$(dpkg --print-architecture)" "$@"
	rm -rf "${tree:?}"/{packages,usr/share/{doc,info,locale,man}}
	for dir in bin lib lib64 sbin; do ln -sfT usr/$dir "$tree/$dir"; done
}

# Most of the real images are Alpine's or BusyBox's, so BusyBox has every command that no later layer replaces.
busybox_tree() {
	local tree=$trees/busybox name
	debian busybox bash busybox
	# Debian's BusyBox drops variables that have a dash in their name, which some tests set.
	mkdir -p "$tree/usr/local/bin"
	ln -s /usr/bin/bash "$tree/usr/local/bin/sh"
	for name in $(chroot "$tree" /bin/busybox --list); do
		[ -e "$tree/usr/bin/$name" ] || ln -s busybox "$tree/usr/bin/$name"
	done
	mkdir -p "$tree"/{home,root,var/run,var/www}
	install -d --mode 1777 "$tree/tmp"
	printf '%s\n' root:x:0:0::/root:/bin/sh nobody:x:65534:65534::/home:/bin/false >"$tree/etc/passwd"
	printf '%s\n' root:x:0: nogroup:x:65534: >"$tree/etc/group"
}

agnhost_tree() {
	local tree=$trees/agnhost
	install -D "$bin/agnhost" "$tree/agnhost"
	ln -s agnhost "$tree/agnhost-2"
	install --mode 644 "$sources"/agnhost/porter/localhost.{crt,key} "$tree"
	mkdir "$tree"/{etc,uploads}
	# A test of supplemental groups knows these two by their numbers.
	cat "$trees/busybox/etc/passwd" - <<<'user-defined-in-image:x:1000:1000::/home:/bin/sh' >"$tree/etc/passwd"
	cat "$trees/busybox/etc/group" - <<<$'user-defined-in-image:x:1000:\ngroup-defined-in-image:x:50000:user-defined-in-image' >"$tree/etc/group"
}

server_tree() {
	local tree=$trees/servers
	debian servers etcd-server nginx
	mkdir -p "$tree"/{usr/local/bin,var/lib/nginx,var/log/nginx}
	ln -s /usr/bin/etcd "$tree/usr/local/bin/etcd"
	cat >"$tree/etc/nginx/nginx.conf" <<-'EOF'
		daemon off;
		pid /tmp/nginx.pid;
		events {}
		http { server { listen 80; root /usr/share/nginx/html; } }
	EOF
}

rm -rf "$trees" "$work/layers"
mkdir -p "$bin" "$work/layers"
programs
sources=$(suite list -m -f '{{.Dir}}' k8s.io/kubernetes)/test/images

busybox_tree
agnhost_tree
server_tree
debian tools bind9-dnsutils curl iproute2 libc-bin netcat-openbsd socat
ln -s nc.openbsd "$trees/tools/usr/bin/nc"
for name in kitten nautilus; do
	install -D --mode 644 --target-directory "$trees/$name" "$sources/$name"/html/*
done
# A test of image volumes knows the real image by this name.
install -D --mode 644 /dev/stdin "$trees/kitten/etc/os-release" <<<'NAME="A stand-in for Alpine Linux"'
install -D --mode 6755 "$bin/nonewprivs" "$trees/nonewprivs/usr/local/bin/nnp"
install -D "$bin/pause" "$trees/pause/pause"
install -D "$bin/sample-apiserver" "$trees/sample-apiserver/sample-apiserver"

for tree in "$trees"/*; do
	tar --create --directory "$tree" --numeric-owner . | gzip --fast >"$work/layers/${tree##*/}.tar.gz"
done
rm -rf "$trees"
