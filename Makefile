# One set of flags for build, vet, lint and test, so that they share a cache.
export CGO_ENABLED := 0
export GOFLAGS := $(GOFLAGS) -trimpath
export PATH := $(PATH):/usr/sbin:/sbin:$(CURDIR)/.tools/bin

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)

.PHONY: build run test test-unit test-race lint generate deps old-kubernetes first-release bench bench-moves postgresql test-tools lint-tools test-setup test-vm test-paired

build:
	go build -ldflags '-s -w -X main.version=$(VERSION)' -o bin/berth .

# The tests take this binary, which saves each of their packages a link.
test test-% bench bench-%: export BERTH_TEST_BUILT := $(CURDIR)/bin/berth

postgresql:
	.ci/install postgresql

test-tools lint-tools:
	.ci/install $(@:-tools=)

deps: build postgresql
	image/kubernetes/build.sh cache $(HOST_ARCH)
	bin/berth deps install --nodes

# The upgrade tests start from these.
old-kubernetes: deps
	bin/berth deps install --kubernetes 1.33.4
	bin/berth deps install --kubernetes 1.34.0 --nodes
	bin/berth deps install --kubernetes 1.34.3 --nodes

# Beside the build, it would compile the same dependencies again.
first-release: build
	tests/first-release

run: deps
	.ci/demo

test-unit:
	.ci/unit

# These tests run uncached, since Go cannot see what the built binary depends on. Most of them wait for much of their time,
# so it takes six to keep two cores busy. Vetting is left to lint.
END_TO_END := go test -count=1 -vet=off -timeout 40m

# tests/previews runs afterwards, alone: it starts ten clusters with nodes at once, which takes both cores. Beside another
# package that step is six times slower, and the tests of both come close to their time limits.
test: old-kubernetes first-release test-tools reference-pds iroh-tools
	$(END_TO_END) -p 2 -parallel 3 $$(go list ./... | grep -v '/tests/previews$$')
	$(END_TO_END) -parallel 3 ./tests/previews

# The rig fails a test if any process of this binary reports a race. The binary is linked with the C library, and takes
# several times the memory, which rules out TestBinaryIsStatic and tests/limits. RACE=./tests/e2e picks one package.
RACE := $(addprefix ./tests/,e2e faults formats gateway iroh market network nodes previews recovery volumes)

test-race: export BERTH_TEST_BUILT := $(CURDIR)/bin/berth-race
test-race: old-kubernetes first-release test-tools reference-pds iroh-tools
	CGO_ENABLED=1 go build -race -ldflags '-s -w -X main.version=$(VERSION)' -o $(BERTH_TEST_BUILT) .
	$(END_TO_END) -p 1 -parallel 2 -skip '^TestBinaryIsStatic$$' $(RACE)

# Each paired suite keeps about one core busy, so two run at a time. The longest go first, so that both cores finish
# together. A suite that needs every core makes itself a prerequisite of test-vm instead, and runs alone afterwards.
PAIRED := test-boot test-mirror test-two-machines test-update test-market test-iroh test-node-restarts test-gateway test-seeded-bidder test-guest
TEST_SETUP := deps old-kubernetes first-release test-tools vm-tools image guest reference-pds iroh-tools
CORES := 2

test-setup: $(TEST_SETUP)

test-vm: test-paired

# A suite that still had a prerequisite to wait for would lose its place in the order.
test-paired: test-setup
	$(MAKE) --jobs 2 --output-sync=target $(TEST_SETUP:%=--assume-old=%) CORES=1 $(PAIRED)

# PARTS picks among starts, writes, lists, idle and density, as a regular expression. ROUNDS is 5, ASLEEP 1000 and AWAKE 100 unless they are set.
bench: deps
	.ci/install bench
	tests/bench/peers
	go test -run '^$$' -bench 'SideBySide/$(PARTS)' -benchtime 1x -timeout 3h -v ./tests/bench

bench-moves: old-kubernetes
	go test -run '^$$' -bench . -benchtime 5x -timeout 40m ./tests/e2e

# The linter caches findings with their paths, and would report those of another checkout, with no exclusion applied.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/.tools/lint-cache

# Started beside the builds, the checks would compile the same packages again. The linters that image/kubernetes goes without
# would analyse all of Kubernetes first.
lint: build lint-tools
	test -z "$$(gofmt -l $$(git ls-files '*.go') | tee /dev/stderr)"
	VET=$$(go tool -n vet) go vet -vettool .ci/vet -tags vm,conformance ./...
	golangci-lint run $$(go list -tags vm,conformance -f '{{.Dir}}' ./... | grep -v '/image/kubernetes')
	golangci-lint run --disable bodyclose,govet,nilerr,staticcheck ./image/kubernetes/...
	actionlint
	go run ./internal/docgen -check

# The references are written from the binary, which holds the CRDs.
generate:
	go run sigs.k8s.io/controller-tools/cmd/controller-gen@v0.23.0 object crd paths=./appliance/api output:crd:dir=appliance/api/crds
	$(MAKE) build
	go run ./internal/docgen

-include image/image.mk
-include image/node/node.mk
-include image/kubernetes/kubernetes.mk
-include image/guest/guest.mk
-include image/iroh/iroh.mk
-include release/release.mk
-include tests/conformance/conformance.mk
-include tests/faults/faults.mk
-include tests/gateway/gateway.mk
-include tests/iroh/iroh.mk
-include tests/market/market.mk
-include tests/nodes/nodes.mk
-include tests/previews/previews.mk
-include tests/recovery/recovery.mk
-include tests/upgradepath/upgradepath.mk
-include tests/volumes/volumes.mk
