# Nodes in rented guests. Two emulated nodes run at once, so this suite has the cores to itself.
.PHONY: test-nodes test-node-restarts test-earlier-nodes bench-nodes

test-vm: test-nodes test-earlier-nodes

test-nodes: old-kubernetes guest vm-tools iroh-tools
	go test -tags vm -count=1 -timeout 60m -v -run VM ./tests/nodes

test-node-restarts: deps guest vm-tools
	go test -tags vm -count=1 -timeout 30m -v -run RentedNodeRejoins ./tests/nodes

test-earlier-nodes: old-kubernetes first-release
	bin/berth deps install --kubernetes 1.33.4 --nodes
	tests/first-release $(RUNTIME)
	go test -tags vm -count=1 -timeout 20m -v -run Earlier ./tests/nodes

bench-nodes: deps guest vm-tools
	go test -tags vm -timeout 40m -run '^$$' -bench . -benchtime 3x ./tests/nodes
	go test -run '^$$' -bench . -benchtime 5x ./components/mesh
	go test -run '^$$' -bench . ./components/link
