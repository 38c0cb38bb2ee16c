#!/bin/bash
# The steps of `make image`. Each leaves its result under .tools/image, and image.mk knows when it is stale.
set -euo pipefail
umask 022
cd "$(dirname "$0")/.."
work=$PWD/.tools/image berth=${BERTH:-bin/berth}
mkdir -p "$work/workspace"

mkosi() {
	PYTHONPATH=$work/mkosi/usr/lib/python3/dist-packages /usr/bin/python3 -m mkosi "$@"
}

# in_debian runs a command in the Debian tree. It sees image/ as /image, and may write to the directory given as /out.
in_debian() {
	local out=$1
	shift
	/usr/bin/python3 "$work/mkosi/usr/lib/python3/dist-packages/mkosi/sandbox.py" \
		--ro-bind "$work/debian/usr" /usr --ro-bind "$work/debian/etc" /etc --ro-bind "$work/debian/var" /var \
		--symlink usr/bin /bin --symlink usr/sbin /sbin --symlink usr/lib /lib --symlink usr/lib64 /lib64 \
		--proc /proc --dev /dev --tmpfs /tmp --ro-bind "$PWD/image" /image --bind "$out" /out \
		--unshare-net --setenv PATH /usr/bin:/usr/sbin --setenv LC_ALL C --chdir /out "$@"
}

# mirror prints the host's own source for the Debian archive with the given label.
mirror() {
	# shellcheck disable=SC2016 # apt expands it
	apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Label: $1" | head -n 1
}

# source_entry prints an apt source.
source_entry() {
	printf 'Types: deb\nURIs: %s\nSuites: %s\nComponents: main non-free-firmware\nSigned-By: %s\n\n' \
		"$1" "$2" /usr/share/keyrings/debian-archive-keyring.gpg
}

# trixie_sources DIR writes DIR/mkosi.sources, which names Debian trixie on the host's own mirrors.
trixie_sources() {
	local main security
	.ci/install indexes
	main=${DEBIAN_MIRROR:-$(mirror Debian)}
	security=$(mirror Debian-Security)
	mkdir -p "$1"
	# A relative of Debian has apt, but no source for Debian itself.
	source_entry "${main:-http://deb.debian.org/debian}" trixie >"$1/mkosi.sources"
	if [ -n "$security" ]; then source_entry "$security" trixie-security >>"$1/mkosi.sources"; fi
}

# unpack DIR ARCH PACKAGE... unpacks trixie's packages for a Debian architecture into DIR, and lists them in DIR/packages.
# It installs nothing, and leaves the host's apt as it is. With DEPENDENCIES=1 it adds the packages that they depend on.
unpack() {
	local to=$1 arch=$2 state deb
	shift 2
	.ci/install packages debian-archive-keyring
	state=$(mktemp --directory --tmpdir="$work/workspace")
	# shellcheck disable=SC2064 # the variable is gone by then
	trap "rm -rf '$state'" EXIT
	trixie_sources "$state/sources"
	mkdir -p "$state/lists/partial" "$to"
	local apt=(apt-get -qq -o Dir::Etc::SourceList=/dev/null -o "Dir::Etc::SourceParts=$state/sources"
		-o "Dir::State::Lists=$state/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$state" -o APT::Sandbox::User=root
		-o "APT::Architecture=$arch" -o "APT::Architectures=$arch" -o Acquire::Languages=none)
	"${apt[@]}" update
	if [ -n "${DEPENDENCIES:-}" ]; then
		"${apt[@]}" -o "Dir::Cache::Archives=$state" -o Debug::NoLocking=true install --download-only --no-install-recommends "$@"
	else
		(cd "$state" && "${apt[@]}" download "$@")
	fi
	for deb in "$state"/*.deb; do
		dpkg-deb --extract "$deb" "$to"
		dpkg-deb --show "$deb"
	done >"$to/packages"
}

# debian unpacks trixie's mkosi, since older ones will not do, and has it install the Debian tree.
debian() {
	.ci/install packages python3
	rm -rf "$work/mkosi"
	unpack "$work/mkosi" "$(dpkg --print-architecture)" mkosi
	trixie_sources "$work/sandbox/etc/apt/sources.list.d"
	mkosi --directory image/debian --sandbox-tree "$work/sandbox" --output-directory "$work" \
		--workspace-directory "$work/workspace" --package-cache-dir "$work/packages" --force build
}

pick() {
	rm -rf "$work/picked"
	mkdir "$work/picked"
	in_debian "$work/picked" /image/pick.sh
}

# default_version prints the version of Kubernetes that Berth runs unless it is told otherwise.
default_version() {
	"$berth" config check /dev/null | /usr/bin/python3 -c 'import json, sys; print(json.load(sys.stdin)["kubernetes"]["version"])'
}

packer() { go build -ldflags '-s -w' -o "$work/pack" ./init/pack; }

# add_openbao TREE puts OpenBao's release into a tree, if it can be fetched. A machine without it fetches it when a cluster needs it.
add_openbao() {
	local cache=$work/openbao program
	if program=$("$work/pack" openbao "$cache"); then
		install -D "$program" "$1/usr/lib/berth/${program#"$(realpath "$cache")"/}"
	else
		echo "The image will have no OpenBao." >&2
	fi
}

# disk adds Berth, Kubernetes, dumbpipe, the guest image and the node runtime, and has mkosi lay out the disk.
disk() {
	local version programs=$work/programs
	version=$(image/kubernetes/build.sh version)
	# A first boot may have no network to get another from.
	[ "$version" = "$(default_version)" ] || { echo "Berth's default version of Kubernetes is not go.mod's $version: change it in appliance/internal/kubeversion." >&2 && exit 1; }
	rm -rf "$programs" "$work/initrd"
	install -D "$berth" "$programs/usr/bin/berth"
	image/kubernetes/build.sh add_to "$programs/usr/lib/berth/kubernetes/$version" x86_64
	image/iroh/build.sh add_to "$programs"
	install -D --mode 644 .tools/guest/guest.qcow2 "$programs/usr/lib/berth/guest/guest.qcow2"
	install -D --mode 644 --target-directory "$programs/usr/lib/berth/nodes/x86_64" .tools/node/x86_64/runtime-1.tar.zst
	echo "${SOURCE_DATE_EPOCH:-$(date +%s)}" >"$programs/usr/lib/berth/build-time"
	packer
	add_openbao "$programs"
	"$work/pack" release "${VERSION:-unknown}" "$(ls "$work/picked/root/usr/lib/postgresql")" "$version" >"$programs/usr/lib/berth/release.json"

	go build -ldflags '-s -w' -o "$work/initrd/init" ./init/initrd
	in_debian "$work/initrd" sh -c 'echo init | cpio --quiet --create --format=newc --owner=0:0 | zstd -q' >"$work/init.cpio.zst"

	mkosi --force build
	rm -f out/berth # mkosi's link to the image
	if [ -n "${SECURE_BOOT_KEY:-}" ]; then
		.ci/install packages mtools openssl sbsigntool
		# An unsigned disk must not pass for a signed one.
		image/sign.sh out/berth.raw "$SECURE_BOOT_KEY" "$SECURE_BOOT_CERT" || { rm out/berth.raw && exit 1; }
	fi
}

# update packs the disk's root and kernel image, and signs them with an SSH key.
update() {
	.ci/install packages openssh-client
	packer
	"$work/pack" update out/berth.raw "$work/programs/usr/lib/berth/release.json" "$1" out/berth.update
}

"$@"
