# Trades of real guests over iroh alone: between public addresses, and through a relay from behind NAT.
.PHONY: test-iroh

test-iroh: deps guest vm-tools iroh-tools
	go test -tags vm -count=1 -parallel $(CORES) -timeout 40m -v -run VM ./tests/iroh
