# The bootable image and the tests that boot it. Both need root and a Debian host, and install their own tools.

IMAGE_WORK := .tools/image
VM_PACKAGES := cloud-image-utils cpio dnsmasq-base iproute2 openssh-client ovmf qemu-system-x86
VM_TEST := go test -tags vm -count=1 -timeout 60m -v ./tests/boot

.PHONY: image vm-tools test-boot test-two-machines test-seeded-bidder bench-vm

image: out/berth.raw

$(IMAGE_WORK)/debian.done: image/debian/mkosi.conf
	image/build.sh debian
	touch $@

$(IMAGE_WORK)/picked.done: $(IMAGE_WORK)/debian.done image/pick.sh $(wildcard image/*.modules)
	image/build.sh pick
	touch $@

# go build touches its output even when nothing changed, so the image depends on a checksum.
$(IMAGE_WORK)/berth.sum: build
	@mkdir -p $(@D)
	@sha256sum --status --check $@ 2>/dev/null || sha256sum bin/berth >$@

out/berth.raw: $(IMAGE_WORK)/picked.done $(IMAGE_WORK)/berth.sum mkosi.conf image/build.sh \
		$(shell find image/repart image/root init/initrd -type f)
	image/build.sh disk

vm-tools:
	.ci/install packages $(VM_PACKAGES)

# tests/boot runs in three parts, which the Makefile pairs with other suites.
test-boot: image vm-tools
	$(VM_TEST) -parallel 1 -skip '^(TestTwoMachines|TestSeededBidder)$$'

test-two-machines: image vm-tools
	$(VM_TEST) -parallel 1 -run '^TestTwoMachines$$'

test-seeded-bidder: image vm-tools reference-pds
	$(VM_TEST) -run '^TestSeededBidder$$'

bench-vm: image vm-tools
	$(VM_TEST) -run '^$$' -bench . -benchtime 3x
