# Trades of real guests: on a local market, on Bluesky's own PDS, and from behind NAT.
.PHONY: test-market test-guest-restarts bench-market reference-pds

reference-pds:
	tests/interop/peer/install

test-market: deps first-release guest vm-tools reference-pds
	go test -tags vm -count=1 -p $(CORES) -timeout 30m -v -run VM ./tests/market ./tests/interop ./tests/network

# The part of test-market that CI runs: one guest that this binary trades, and one that it adopts from the first release.
test-guest-restarts: deps first-release guest vm-tools
	go test -tags vm -count=1 -timeout 20m -v -run '^TestVM(OutlivesRestarts|OfTheFirstReleaseIsAdopted)$$' ./tests/market

bench-market: deps guest vm-tools
	go test -tags vm -timeout 30m -run '^$$' -bench Receipt -benchtime 15x ./tests/market
	go test -tags vm -timeout 30m -run '^$$' -bench Held -benchtime 3x ./tests/market
