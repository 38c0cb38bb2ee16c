#!/bin/bash
# `make node-runtime`: assembles .tools/node/ARCH/runtime-1.tar.zst without running any program of that architecture.
set -euo pipefail
umask 022
cd "$(dirname "$0")/../.."
export CGO_ENABLED=0

# Debian and Go have the same names for these two.
case ${1:-} in
x86_64) arch=amd64 ;;
aarch64) arch=arm64 ;;
*) echo "usage: $0 x86_64|aarch64" >&2 && exit 2 ;;
esac
machine=$1 work=$PWD/.tools/node/$1
debian=$work/debian root=$work/root
# The node agent makes /run/berth-node/runtime a link to wherever it unpacked the archive.
libraries=/run/berth-node/runtime/lib

programs=(bin/containerd bin/containerd-shim-runc-v2 bin/ctr sbin/runc sbin/nft sbin/xtables-nft-multi)
packages=(containerd runc nftables iptables
	libbsd0 libc6 libedit2 libgmp10 libjansson4 libmd0 libmnl0 libnftables1 libnftnl11 libseccomp2 libtinfo6 libxtables12)

# debian_programs takes Debian's programs, and binds them to the archive's own loader and libraries.
debian_programs() {
	local package name from=$debian/usr/lib/$machine-linux-gnu
	image/build.sh unpack "$debian" $arch base-files "${packages[@]}"
	# kube-proxy uses no labels, and their extension alone needs two more libraries.
	rm "$from/xtables/libxt_connlabel.so"
	go run ./image/node/bundle "$from" "$root" $libraries "${programs[@]/#/$debian/usr/}" "$from"/xtables/lib{xt,ipt}_*.so
	for name in iptables iptables-save iptables-restore; do
		install -D image/node/iptables.sh "$root/iptables/$name"
	done
	for package in "${packages[@]}"; do
		install -D --mode 644 "$debian/usr/share/doc/$package/copyright" "$root/licenses/$package/copyright"
	done
	cp --recursive --dereference "$debian/usr/share/common-licenses" "$debian/packages" "$root/licenses"
}

cni_plugins() {
	local modules module version dir
	GOARCH=$arch go -C image/node/cni build -buildvcs=false -trimpath -ldflags '-s -w' -o "$root/cni/" tool
	modules=$(GOARCH=$arch go -C image/node/cni list -deps -f '{{with .Module}}{{.Path}} {{.Version}} {{.Dir}}{{end}}' tool | sort -u)
	while read -r module version dir; do
		install -D --mode 644 --target-directory "$root/licenses/$module" "$dir"/LICENSE*
		printf '%s\t%s\n' "$module" "$version" >>"$root/licenses/packages"
	done <<<"$modules"
	# Go's own library is under the licence of its x modules.
	cp --recursive "$root/licenses/golang.org/x/sys" "$root/licenses/go"
}

pause_image() {
	GOARCH=$arch go build -buildvcs=false -trimpath -ldflags '-s -w' -o "$work/pause" ./image/node/pause
	go run ./image/node/pack berth.internal/pause:1 $arch <"$work/pause" >"$root/pause.tar"
}

.ci/install packages zstd
rm -rf "$debian" "$root"
mkdir -p "$root"/{bin,cni,lib,licenses}
debian_programs
cni_plugins
pause_image

# The same inputs give the same archive, so a rebuild does not change the sum that nodes are told. The window of
# 64 MiB lets the programs share the code that they have in common.
tar --create --directory "$root" --sort name --mtime @0 --owner 0 --group 0 --numeric-owner bin cni iptables lib licenses pause.tar |
	zstd -q -9 --long=26 --force -o "$work/runtime.new"
rm -rf "$debian" "$root" "$work/pause"
mv "$work/runtime.new" "$work/runtime-1.tar.zst"
