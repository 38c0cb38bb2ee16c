# The faults of volumes that `make test` has no time for.
.PHONY: test-volumes test-volume-kills test-volume-guest test-volume-power bench-volumes

test-volumes: test-volume-kills test-volume-guest test-volume-power

test-volume-kills: deps test-tools
	BERTH_TEST_KILLS=50 go test -count=1 -timeout 60m -v -run Kills ./tests/volumes

test-volume-guest: deps guest vm-tools
	go test -tags vm -count=1 -timeout 30m -v -run VM ./tests/volumes

test-volume-power: deps image vm-tools
	$(VM_TEST) -run '^TestVolumeOutlivesPowerCuts$$'

bench-volumes: deps
	go test -run '^$$' -bench . -benchtime 1x -timeout 20m ./tests/volumes
