# One set of flags for build, vet, lint and test, so that they share a cache.
export CGO_ENABLED := 0
export GOFLAGS := $(GOFLAGS) -trimpath
export PATH := $(PATH):/usr/sbin:/sbin:$(CURDIR)/.tools/bin

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)

.PHONY: build run test lint generate deps bench

build:
	go build -ldflags '-s -w -X main.version=$(VERSION)' -o bin/berth .

deps: build
	.ci/install postgresql
	bin/berth deps install --nodes

run: deps
	.ci/demo

# Packages run one at a time, since some need every core, and uncached, since Go cannot see what the built binary depends on.
test: deps
	.ci/install test
	go test -p 1 -count=1 -timeout 40m ./...

bench: deps
	.ci/install bench
	go test -run '^$$' -bench . -benchtime 5x -timeout 40m ./tests/e2e

lint:
	.ci/install lint
	test -z "$$(gofmt -l $$(git ls-files '*.go') | tee /dev/stderr)"
	go vet -tags vm ./...
	golangci-lint run

generate:
	go run sigs.k8s.io/controller-tools/cmd/controller-gen@v0.23.0 object crd paths=./appliance/api output:crd:dir=appliance/api/crds

-include image/image.mk
-include image/node/node.mk
-include image/guest/guest.mk
-include tests/market/market.mk
-include tests/nodes/nodes.mk
