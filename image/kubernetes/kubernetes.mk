# Kubernetes as one static program, of the version in go.mod. `make kubernetes ARCH=aarch64` builds it for nodes of the other architecture.

.PHONY: kubernetes

kubernetes:
	image/kubernetes/build.sh cache $(ARCH)
