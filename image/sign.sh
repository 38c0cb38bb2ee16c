#!/bin/bash
# sign.sh DISK KEY CERTIFICATE signs a disk image's loader and kernel image for Secure Boot, and adds what the firmware
# needs to trust the certificate. The kernel inside the image is not signed with the key: it could then be booted with
# another initrd, and the TPM would take that for Berth.
set -euo pipefail
esp=$1@@1M key=$2 certificate=$3
owner=b3d1a0c4-6e52-4f0b-9c57-0d7a1e5b8f21
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT

openssl x509 -in "$certificate" -outform DER -out "$work/berth.cer" ||
	{ echo "$certificate is no PEM certificate: docs/image.md shows how to make one." >&2 && exit 1; }
[ "$(openssl pkey -in "$key" -pubout)" = "$(openssl x509 -in "$certificate" -noout -pubkey)" ] ||
	{ echo "$key is not the PEM key of $certificate: give the two that were made together." >&2 && exit 1; }

for program in $(mdir -i "$esp" -b ::/EFI/BOOT ::/EFI/systemd ::/EFI/Linux); do
	mcopy -i "$esp" -n "$program" "$work/plain.efi"
	sbsign --key "$key" --cert "$certificate" --output "$work/signed.efi" "$work/plain.efi"
	mcopy -i "$esp" -o "$work/signed.efi" "$program"
done

# systemd-boot enrols these in a virtual machine that has no keys yet, and elsewhere offers them in its menu.
mkdir "$work/auto"
sbsiglist --owner $owner --type x509 --output "$work/list" "$work/berth.cer"
for variable in PK KEK db; do
	sbvarsign --attr NON_VOLATILE,BOOTSERVICE_ACCESS,RUNTIME_ACCESS,TIME_BASED_AUTHENTICATED_WRITE_ACCESS \
		--key "$key" --cert "$certificate" --output "$work/auto/$variable.auth" $variable "$work/list"
done
mcopy -i "$esp" -o -s "$work/auto" ::/loader/keys
mcopy -i "$esp" -o "$work/berth.cer" ::/
