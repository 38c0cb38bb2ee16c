# One set of flags for build, vet, lint and test, so that they share a cache.
export CGO_ENABLED := 0
export GOFLAGS := $(GOFLAGS) -trimpath

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)

.PHONY: build
build:
	go build -ldflags '-s -w -X main.version=$(VERSION)' -o bin/berth .
