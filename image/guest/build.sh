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

# disk makes what any cloud image is: a qcow2 file that a BIOS can boot. It mounts nothing.
disk() {
	.ci/install packages dosfstools e2fsprogs fdisk mtools qemu-utils syslinux syslinux-common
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
	mke2fs -q -F -t ext4 -b 4096 -L root -d "$work/root" -E offset=$((32 * mib)),lazy_itable_init=0 "$raw" 992M

	qemu-img convert -c -f raw -O qcow2 -o compression_type=zstd "$raw" "$work/guest.new"
	rm "$raw"
	mv "$work/guest.new" "$work/guest.qcow2"
}

"$@"
