# Kubernetes as one static program, of the version in go.mod. `make kubernetes ARCH=aarch64` builds it for nodes of the other architecture.

# It keeps its time while the program is the same.
KUBERNETES_SUM := bin/kubernetes/$(HOST_ARCH)/SHA256SUMS

.PHONY: kubernetes

kubernetes:
	image/kubernetes/build.sh build $(ARCH)
	image/kubernetes/build.sh cache $(ARCH)

# Half of its packages are Berth's too, and beside that build it would compile them again.
$(KUBERNETES_SUM): build
	image/kubernetes/build.sh build $(HOST_ARCH)

deps lint out/berth.raw: $(KUBERNETES_SUM)
