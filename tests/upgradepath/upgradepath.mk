# One cluster through every minor version. The first run builds 1.35 and 1.36, which conda-forge lacks.
.PHONY: test-upgrade-path

test-upgrade-path: old-kubernetes test-tools node-runtime
	tests/upgradepath/build-kubernetes 1.35.12
	tests/upgradepath/build-kubernetes 1.36.8
	go test -tags vm -count=1 -timeout 40m -v ./tests/upgradepath
