#!/bin/bash
# The steps of `make guest`. Each leaves its result under .tools/guest, and guest.mk knows when it is stale.
set -euo pipefail
umask 022
cd "$(dirname "$0")/../.."
work=$PWD/.tools/guest
mkdir -p "$work/workspace"

tree() {
	image/build.sh mkosi --directory image/guest --sandbox-tree "$PWD/.tools/image/sandbox" --output-directory "$work" \
		--workspace-directory "$work/workspace" --package-cache-dir "$PWD/.tools/image/packages" --force build
	rm -rf "$work"/root/{boot/loader,efi,init,work} # mkosi's own
}

# gather DIR lays out the root file system: the tree without what the boot partition holds, a node's programs and dumbpipe.
gather() {
	local node=$1/usr/lib/berth/node
	rm -rf "$1"
	cp --archive --link "$work/root" "$1"
	rm -r "$1/boot/bios"
	mkdir -p "$node/runtime-1"
	tar --extract --file .tools/node/x86_64/runtime-1.tar.zst --directory "$node/runtime-1"
	image/kubernetes/build.sh add_to "$node/kubernetes-$(image/kubernetes/build.sh version)" x86_64
	image/iroh/build.sh add_to "$1" /usr/local/bin
	# Other requesters' user data downloads its own unless it finds this.
	image/iroh/build.sh release >"$1/usr/local/bin/dumbpipe.version"
}

# disk makes what any cloud image is: a qcow2 file that a BIOS can boot. It mounts nothing.
disk() {
	.ci/install packages dosfstools e2fsprogs fdisk mtools qemu-utils syslinux syslinux-common zstd
	local raw=$work/guest.raw mib=$((1 << 20))
	rm -f "$raw"
	# The root partition claims all that an MBR can. Linux cuts it to the disk that it finds, so no boot has to grow it.
	truncate --size 2047G "$raw"
	printf '%s\n' 'start=1MiB, size=31MiB, type=e, bootable' 'start=32MiB, type=83' | sfdisk --quiet "$raw"
	truncate --size 1G "$raw"
	dd if=/usr/lib/syslinux/mbr/mbr.bin of="$raw" conv=notrunc status=none

	mkfs.fat -F 16 -n BOOT --offset 2048 -h 2048 "$raw" $((31 * 1024)) >/dev/null 2>&1
	mcopy -i "$raw@@$mib" "$work"/root/boot/bios/* ::
	syslinux --install --offset $mib "$raw"
	gather "$work/files"
	mke2fs -q -F -t ext4 -b 4096 -L root -d "$work/files" -E offset=$((32 * mib)),lazy_itable_init=0 "$raw" 992M
	rm -r "$work/files"

	# Each cluster is compressed alone, and clusters of this size make the file a twentieth smaller than the default.
	qemu-img convert -c -f raw -O qcow2 -o compression_type=zstd,cluster_size=256K "$raw" "$work/guest.new"
	rm "$raw"
	mv "$work/guest.new" "$work/guest.qcow2"
}

"$@"
