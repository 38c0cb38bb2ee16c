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
debian_libraries=$debian/usr/lib/$machine-linux-gnu
# The node agent makes /run/berth-node/runtime a link to wherever it unpacked the archive.
libraries=/run/berth-node/runtime/lib

packages=(nftables iptables
	libbsd0 libc6 libedit2 libgmp10 libjansson4 libmd0 libmnl0 libnftables1 libnftnl11 libseccomp2 libtinfo6 libxtables12)

# build MODULE TAGS LDFLAGS OUTPUT PACKAGE builds in one of the modules here, and adds the licences of all that it links.
build() {
	local go=(env "GOARCH=$arch" go -C "image/node/$1") modules module version dir
	"${go[@]}" build -buildvcs=false -trimpath -tags "$2" -ldflags "-s -w $3" -o "$4" "$5"
	modules=$("${go[@]}" list -tags "$2" -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Version}} {{.Dir}}{{end}}{{end}}' "$5" | sort -u)
	while read -r module version dir; do
		find "$dir" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) \
			-exec install -D --mode 644 --target-directory "$root/licenses/$module" {} +
		printf '%s\t%s\n' "$module" "$version" >>"$root/licenses/packages"
	done <<<"$modules"
}

debian_packages() {
	local package
	image/build.sh unpack "$debian" $arch base-files libc6-dev libseccomp-dev linux-libc-dev "${packages[@]}"
	for package in "${packages[@]}"; do
		install -D --mode 644 "$debian/usr/share/doc/$package/copyright" "$root/licenses/$package/copyright"
	done
	cp --recursive --dereference "$debian/usr/share/common-licenses" "$root/licenses"
	grep -v -e '-dev[:[:space:]]' "$debian/packages" >"$root/licenses/packages"
}

# runc is partly C, and is compiled against the libraries that the archive will have.
runc() {
	local compiler=gcc-${machine/_/-}-linux-gnu
	[ "$machine" != "$(uname -m)" ] || compiler=gcc
	.ci/install packages "$compiler"
	CGO_ENABLED=1 CC=$machine-linux-gnu-gcc PKG_CONFIG=true CGO_CFLAGS="-O2 --sysroot=$debian" \
		CGO_LDFLAGS="--sysroot=$debian -B$debian_libraries -lseccomp" \
		build runc seccomp,urfave_cli_no_docs,netgo,osusergo '' "$debian/usr/sbin/runc" tool
}

# linked_programs binds the programs that are not static to the archive's own loader and libraries.
linked_programs() {
	local name
	# kube-proxy uses no labels, and their extension alone needs two more libraries.
	rm "$debian_libraries/xtables/libxt_connlabel.so"
	go run ./image/node/bundle "$debian_libraries" "$root" $libraries \
		"$debian"/usr/sbin/{runc,nft,xtables-nft-multi} "$debian_libraries"/xtables/lib{xt,ipt}_*.so
	for name in iptables iptables-save iptables-restore; do
		install -D image/node/iptables.sh "$root/iptables/$name"
	done
}

containerd() {
	local module=github.com/containerd/containerd/v2 version
	version=$(go -C image/node/containerd list -m -f '{{.Version}}' $module)
	build containerd '' "-X $module/version.Version=${version#v}" "$root/bin/containerd" .
	build containerd no_grpc "-X $module/version.Version=${version#v}" "$root/bin/" tool
	install image/node/ctr.sh "$root/bin/ctr"
	# A runtime without this file has containerd 1.7.
	echo "${version#v}" >"$root/containerd.version"
}

pause_image() {
	GOARCH=$arch go build -buildvcs=false -trimpath -ldflags '-s -w' -o "$work/pause" ./image/node/pause
	go run ./image/node/pack berth.internal/pause:1 $arch <"$work/pause" >"$root/pause.tar"
}

.ci/install packages zstd
rm -rf "$debian" "$root"
mkdir -p "$root"/{bin,cni,lib,licenses}
debian_packages
runc
linked_programs
containerd
build cni '' '' "$root/cni/" tool
pause_image
# Go's own library is under the licence of its x modules.
cp --recursive "$root/licenses/golang.org/x/sys" "$root/licenses/go"
LC_ALL=C sort --unique --output "$root/licenses/packages" "$root/licenses/packages"

# The same inputs give the same archive, so a rebuild does not change the sum that nodes are told. The window of
# 64 MiB lets the programs share the code that they have in common.
tar --create --directory "$root" --sort name --mtime @0 --owner 0 --group 0 --numeric-owner bin cni containerd.version iptables lib licenses pause.tar |
	zstd -q -9 --long=26 --force -o "$work/runtime.new"
rm -rf "$debian" "$root" "$work/pause"
mv "$work/runtime.new" "$work/runtime-1.tar.zst"
