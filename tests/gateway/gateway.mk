# Guests that tenants rent through a gateway, and how a gateway's answers scale.
.PHONY: test-gateway bench-gateway

test-gateway: deps guest vm-tools test-tools reference-pds
	go test -tags vm -count=1 -timeout 30m -v -run VM ./tests/gateway

bench-gateway: deps reference-pds
	go test -timeout 30m -run '^$$' -bench ListClusters -benchtime 1x ./tests/gateway
