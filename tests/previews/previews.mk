# Charts, clones and sign-in on local nodes. `make test` runs these tests too.
.PHONY: test-previews bench-previews preview-tools

preview-tools: test-tools reference-pds
	tests/previews/provider/install

test test-race test-setup: preview-tools

test-previews: deps preview-tools
	$(END_TO_END) -v ./tests/previews

bench-previews: deps preview-tools
	tests/bench/peers
	go test -run '^$$' -bench . -benchtime 5x -timeout 30m ./tests/previews
