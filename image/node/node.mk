# The runtime that nodes download: containerd, runc, nft, iptables, the CNI plugins and the pause image. It needs root and apt.

# `make node-runtime ARCH=aarch64` assembles it for the other architecture.
HOST_ARCH := $(shell uname -m)
ARCH := $(HOST_ARCH)
NODE_ARCHES := x86_64 aarch64
NODE_WORK := .tools/node
NODE_CACHE := $(or $(BERTH_CACHE_DIR),/var/cache/berth)/nodes
RUNTIME := runtime-1.tar.zst

.PHONY: node-runtime

node-runtime: $(NODE_CACHE)/$(ARCH)/$(RUNTIME)

deps: $(NODE_CACHE)/$(HOST_ARCH)/$(RUNTIME)

$(NODE_ARCHES:%=$(NODE_CACHE)/%/$(RUNTIME)): $(NODE_CACHE)/%: $(NODE_WORK)/%
	install -D --mode 644 $< $@.new
	mv $@.new $@

# Beside Berth's build, it would compile the packages that they share again.
$(NODE_ARCHES:%=$(NODE_WORK)/%/$(RUNTIME)): $(NODE_WORK)/%/$(RUNTIME): \
		$(shell find image/node -type f ! -name node.mk ! -name '*_test.go') components/oci/write.go | build
	image/node/build.sh $*

out/berth.raw: $(NODE_WORK)/x86_64/$(RUNTIME)
