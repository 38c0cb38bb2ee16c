# The files of a release, in out/dist, and the tests that use them outside the checkout.
.PHONY: dist test-release

# ARCHES=amd64 saves compiling everything a second time.
ARCHES := amd64 arm64

dist: image
	VERSION='$(VERSION)' UPDATE_KEY='$(UPDATE_KEY)' release/build.sh $(ARCHES)

test-release: dist
	.ci/install packages man-db systemd
	go test -tags vm -count=1 -timeout 30m -v ./tests/release
