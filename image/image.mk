# The bootable image and the tests that boot it. Both need root and a Debian host, and install their own tools.

IMAGE_WORK := .tools/image
VM_PACKAGES := cloud-image-utils cpio cryptsetup-bin dnsmasq-base erofs-utils fdisk iproute2 mtools openssh-client openssl ovmf \
	qemu-system-x86 sbsigntool swtpm
VM_TEST := go test -tags vm -count=1 -timeout 90m -v ./tests/boot

.PHONY: image update vm-tools test-boot test-mirror test-update test-update-long test-one-boot test-two-machines test-seeded-bidder bench-vm

image: deps out/berth.raw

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

# The disk is made again for another Secure Boot certificate, or for none.
$(IMAGE_WORK)/signer: build
	$(if $(SECURE_BOOT_KEY),$(if $(SECURE_BOOT_CERT),,$(error SECURE_BOOT_KEY needs SECURE_BOOT_CERT too)))
	$(if $(SECURE_BOOT_CERT),$(if $(SECURE_BOOT_KEY),,$(error SECURE_BOOT_CERT needs SECURE_BOOT_KEY too)))
	@mkdir -p $(@D)
	@cmp --silent '$(or $(SECURE_BOOT_CERT),/dev/null)' $@ || cat '$(or $(SECURE_BOOT_CERT),/dev/null)' >$@

out/berth.raw: $(IMAGE_WORK)/picked.done $(IMAGE_WORK)/berth.sum $(IMAGE_WORK)/signer mkosi.conf image/build.sh image/sign.sh \
		$(shell find image/repart image/root init/initrd init/pack -type f)
	VERSION='$(VERSION)' SECURE_BOOT_KEY='$(SECURE_BOOT_KEY)' SECURE_BOOT_CERT='$(SECURE_BOOT_CERT)' image/build.sh disk

ifneq ($(filter update,$(MAKECMDGOALS)),)
$(if $(UPDATE_KEY),,$(error make update needs UPDATE_KEY, the SSH key that signs it: see docs/image.md))
endif

update: image
	image/build.sh update '$(UPDATE_KEY)'

vm-tools:
	.ci/install packages $(VM_PACKAGES)

# tests/boot runs in parts, which the Makefile pairs with other suites.
test-boot: image vm-tools
	$(VM_TEST) -parallel 1 -skip '^(TestOneBoot|TestTwoMachines|TestSeededBidder|TestMirror.*|TestUpdate.*|TestVolume.*|TestFault.*)$$'

test-mirror: image vm-tools
	$(VM_TEST) -parallel 1 -run '^TestMirror'

test-two-machines: image vm-tools
	$(VM_TEST) -parallel 1 -run '^TestTwoMachines$$'

# The first boot of test-two-machines, for CI.
test-one-boot: image vm-tools
	$(VM_TEST) -run '^TestOneBoot$$'

test-seeded-bidder: image vm-tools reference-pds
	$(VM_TEST) -run '^TestSeededBidder$$'

test-update: image vm-tools
	$(VM_TEST) -run '^TestUpdate$$'

# The rest of updates and encryption takes too long for test-vm.
test-update-long: image vm-tools old-kubernetes
	$(VM_TEST) -timeout 3h -parallel 1 -run '^TestUpdate.+$$'

bench-vm: image vm-tools
	$(VM_TEST) -run '^$$' -bench . -benchtime 3x
