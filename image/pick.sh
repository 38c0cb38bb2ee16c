#!/bin/bash
# Runs inside the Debian tree and copies what the appliance needs, and nothing else, to /out/root.
# It also packs the initrd's kernel modules and microcode, and lists the packages that files were taken from.
set -euo pipefail
shopt -s nullglob

kernel=$(ls /usr/lib/modules)
modules=/usr/lib/modules/$kernel
postgres=/usr/lib/postgresql/17

programs=(
	/usr/bin/cp # copies the data before an update migrates it
	/usr/bin/dash # initdb and pg_ctl start their children through /bin/sh
	/usr/bin/kmod # the kernel runs modprobe for file systems, link types and nftables
	/usr/bin/qemu-img /usr/bin/qemu-system-x86_64
	/usr/sbin/debugfs # reads the nodes' programs from the guest image of the release before
	/usr/bin/mount /usr/bin/umount /usr/sbin/cryptsetup /usr/sbin/e2fsck /usr/sbin/mke2fs
	/usr/sbin/mdadm
	# pg_upgrade runs the first two from the root before, and the rest from its own.
	"$postgres"/bin/{pg_controldata,pg_resetwal,pg_dump,pg_dumpall,pg_restore,pg_upgrade,psql,vacuumdb}
	"$postgres"/bin/{initdb,pg_ctl,postgres} "$postgres"/lib/{dict_snowball,plpgsql}.so
)
files=(
	/etc/mke2fs.conf /etc/ssl/certs/ca-certificates.crt /usr/lib/locale/C.utf8
	/usr/share/postgresql/17/{*.bki,*.sample,*.sql,*.txt,extension/plpgsql*,timezonesets,tsearch_data}
	/usr/share/zoneinfo/{Etc/UTC,UTC,Etc/GMT,GMT}
	/usr/share/qemu/{efi-virtio.rom,kvmvapic.bin,linuxboot_dma.bin,pvh.bin,qboot.rom}
	/usr/share/seabios/{bios-256k.bin,bios-microvm.bin,vgabios-stdvga.bin}
	/usr/lib/systemd/boot/efi
)

# take copies files to the same paths in the root, with links resolved.
take() {
	cp --recursive --dereference --parents --preserve=mode,timestamps --target-directory=/out/root "$@"
	realpath "$@" >>/tmp/taken
}

# take_modules ROOT LIST... unpacks the listed modules and their dependencies. EROFS and the initrd compress them
# again, in ways that are quicker to undo.
take_modules() {
	local root=$1 prefix module
	shift
	grep -hv -e '^#' -e '^$' "$@" | while read -r prefix; do
		grep "^kernel/$prefix" "$modules/modules.dep" || echo "pick.sh: Linux $kernel has no module $prefix" >&2
	done | tr -s ': ' '\n' | sort -u | while read -r module; do
		mkdir -p "$root$modules/${module%/*}"
		xz --decompress --stdout "$modules/$module" >"$root$modules/${module%.xz}"
	done
	cp "$modules"/modules.{builtin,builtin.modinfo,order} "$root$modules"
	depmod --basedir "$root/usr" "$kernel"
}

mkdir -p /out/root/{boot,dev,efi,proc,run,sys,tmp,var,usr/{bin,sbin,lib,lib64}}
for dir in bin sbin lib lib64; do ln -s "usr/$dir" "/out/root/$dir"; done
ln -s ../bin/berth /out/root/usr/sbin/init
ln -s dash /out/root/usr/bin/sh
for name in depmod modprobe; do ln -s ../bin/kmod "/out/root/usr/sbin/$name"; done # mkosi runs the first

mapfile -t libraries < <(ldd "${programs[@]}" | grep -o '/lib[^ :]* ' | sed 's|^|/usr|; s| $||' | sort -u)
take "${programs[@]}" "${libraries[@]}" "${files[@]}"
ln -s ../usr/lib/os-release /out/root/etc/os-release
ln -s ../proc/self/mounts /out/root/etc/mtab
ln -s ../run/resolv.conf /out/root/etc/resolv.conf
ln -s ../run/berth-files /out/root/etc/berth

# systemd-repart would label the seed's file system after its partition.
mkfs.fat -C -F 16 -n CIDATA /out/root/var/seed.img $((64 * 1024)) >/dev/null

take_modules /out/root /image/initrd.modules /image/root.modules
# Only the ESP needs the kernel. mkosi looks for it beside the modules, and /var stays out of the root.
cp "$modules/vmlinuz" /out/root/var
ln -s ../../../../var/vmlinuz "/out/root$modules"
echo "/boot/vmlinuz-$kernel" >>/tmp/taken
# Debian does not have every file that a driver can use.
mkdir -p /out/root/usr/share/doc
find "/out/root$modules" -name '*.ko' | sort | while read -r module; do
	modinfo --field firmware "$module" | sort -u | while read -r name; do
		if [ -e "/usr/lib/firmware/$name" ]; then take "/usr/lib/firmware/$name"; else echo "$(basename "$module" .ko) $name"; fi
	done
done >/out/root/usr/share/doc/missing-firmware

# The kernel looks for microcode before it can unpack anything, so this archive is the first, and is not compressed.
microcode=/tmp/early/kernel/x86/microcode
mkdir -p $microcode
cat /usr/lib/firmware/amd-ucode/microcode_amd*.bin >$microcode/AuthenticAMD.bin
iucode_tool --quiet --write-to=$microcode/GenuineIntel.bin /usr/lib/firmware/intel-ucode/*
(cd /tmp/early && find . | sort | cpio --quiet --create --format=newc --owner=0:0) >/out/microcode.cpio
realpath /usr/lib/firmware/{amd,intel}-ucode/* >>/tmp/taken

take_modules /tmp/initrd /image/initrd.modules
(cd /tmp/initrd && find . | sort | cpio --quiet --create --format=newc --owner=0:0) | zstd -q -12 -o /out/modules.cpio.zst

# The licences travel with the files. A few of those were made at installation, and belong to no package.
mapfile -t packages < <(sort -u /tmp/taken | xargs dpkg-query --search 2>/dev/null | grep -v '^diversion' |
	sed 's/: .*//; s/, /\n/g' | sed 's/:.*//' | sort -u)
for package in "${packages[@]}" ca-certificates; do take "/usr/share/doc/$package/copyright"; done
take /usr/share/common-licenses
dpkg-query --show "${packages[@]}" ca-certificates >/out/root/usr/share/doc/packages
