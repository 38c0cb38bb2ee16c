# Kubernetes' conformance suite, on native nodes. FOCUS picks tests by a regular expression, and PART is parallel or serial.
.PHONY: test-conformance conformance-tools

conformance-tools: .tools/conformance/built
	.ci/install conformance

.tools/conformance/built: $(addprefix tests/conformance/,build.sh suite/go.mod) image/node/pause/main.go
	tests/conformance/build.sh
	touch $@

test-conformance: export BERTH_TEST_FOCUS = $(value FOCUS)
test-conformance: deps conformance-tools
	go test -tags conformance -count=1 -vet=off -timeout 3h -v -run 'Conformance/$(PART)' ./tests/conformance
