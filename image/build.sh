#!/bin/bash
# The steps of `make image`. Each leaves its result under .tools/image, and image.mk knows when it is stale.
set -euo pipefail
umask 022
cd "$(dirname "$0")/.."
work=$PWD/.tools/image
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

# packages installs those of the host's packages that are missing.
packages() {
	if [ "$(dpkg-query --show --showformat='${db:Status-Status}\n' "$@" 2>&1 | sort -u)" != installed ]; then
		apt-get update -qq
		DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
	fi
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

# debian unpacks trixie's mkosi, since older ones will not do, and has it install the Debian tree.
debian() {
	packages python3 debian-archive-keyring
	apt-get update -qq
	local sources=$work/sandbox/etc/apt/sources.list.d/mkosi.sources main security
	main=${DEBIAN_MIRROR:-$(mirror Debian)}
	security=$(mirror Debian-Security)
	if [ -z "$main" ]; then
		echo "This host's apt has no Debian source. Name one with DEBIAN_MIRROR=URL." >&2
		exit 1
	fi
	rm -rf "$work/apt" "$work/mkosi"
	mkdir -p "${sources%/*}" "$work/apt/lists/partial"
	source_entry "$main" trixie >"$sources"
	if [ -n "$security" ]; then source_entry "$security" trixie-security >>"$sources"; fi

	local apt=(apt-get -qq -o Dir::Etc::SourceList=/dev/null -o "Dir::Etc::SourceParts=${sources%/*}"
		-o "Dir::State::Lists=$work/apt/lists" -o "Dir::Cache=$work/apt" -o APT::Sandbox::User=root)
	"${apt[@]}" update
	(cd "$work/apt" && "${apt[@]}" download mkosi/trixie && dpkg-deb --extract mkosi_*.deb "$work/mkosi")

	mkosi --directory image/debian --sandbox-tree "$work/sandbox" --output-directory "$work" \
		--workspace-directory "$work/workspace" --package-cache-dir "$work/packages" --force build
}

pick() {
	rm -rf "$work/picked"
	mkdir "$work/picked"
	in_debian "$work/picked" /image/pick.sh
}

# disk adds Berth, Kubernetes and the guest image, and has mkosi lay out the disk.
disk() {
	local version kubernetes programs=$work/programs berth=${BERTH:-bin/berth}
	version=$("$berth" config check /dev/null | /usr/bin/python3 -c 'import json, sys; print(json.load(sys.stdin)["kubernetes"]["version"])')
	kubernetes=${BERTH_CACHE_DIR:-/var/cache/berth}/kubernetes/$version
	[ -d "$kubernetes" ] || "$berth" deps install
	rm -rf "$programs" "$work/initrd"
	install -D "$berth" "$programs/usr/bin/berth"
	install -D --target-directory "$programs/usr/lib/berth/kubernetes/$version" \
		"$kubernetes"/kube-{apiserver,controller-manager,scheduler}
	install -D --mode 644 .tools/guest/guest.qcow2 "$programs/usr/lib/berth/guest/guest.qcow2"
	echo "${SOURCE_DATE_EPOCH:-$(date +%s)}" >"$programs/usr/lib/berth/build-time"

	go build -ldflags '-s -w' -o "$work/initrd/init" ./init/initrd
	in_debian "$work/initrd" sh -c 'echo init | cpio --quiet --create --format=newc --owner=0:0 | zstd -q' >"$work/init.cpio.zst"

	mkosi --force build
	rm -f out/berth # mkosi's link to the image
}

"$@"
