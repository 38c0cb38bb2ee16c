# Each fault in full size. Those that need a node, a market or the image lie with that part's tests, and have Fault in their names.
.PHONY: test-faults bench-neighbour

test-faults: test-setup
	go test -tags vm -count=1 -timeout 2h -v ./tests/faults
	go test -tags vm -count=1 -timeout 2h -v -run '^TestFault[A-Z]' ./tests/boot ./tests/network ./tests/nodes

bench-neighbour: deps
	go test -run '^$$' -bench Neighbour -benchtime 5x -timeout 30m ./tests/faults
