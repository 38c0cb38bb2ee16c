# The image that rented guests boot. It needs root and a Debian host, and takes its mkosi from image.mk.

GUEST_WORK := .tools/guest
GUEST_CACHED := $(or $(BERTH_CACHE_DIR),/var/cache/berth)/guest/guest.qcow2

.PHONY: guest test-guest bench-guest

guest: deps $(GUEST_CACHED)

# Running guests keep the file that they opened.
$(GUEST_CACHED): $(GUEST_WORK)/guest.qcow2
	install -D --mode 644 $< $@.new
	mv $@.new $@

$(GUEST_WORK)/tree.done: $(shell find image/guest -type f ! -name build.sh ! -name guest.mk) | $(IMAGE_WORK)/debian.done
	image/guest/build.sh tree
	touch $@

$(GUEST_WORK)/guest.qcow2: $(GUEST_WORK)/tree.done $(KUBERNETES_SUM) $(NODE_WORK)/x86_64/$(RUNTIME) image/guest/build.sh
	image/guest/build.sh disk

out/berth.raw: $(GUEST_WORK)/guest.qcow2

test-guest: guest vm-tools
	go test -tags vm -count=1 -timeout 30m -v -run VM ./components/qemu

bench-guest: guest vm-tools
	go test -tags vm -timeout 30m -run '^$$' -bench . -benchtime 3x ./components/qemu
