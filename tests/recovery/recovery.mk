# Backups of a whole appliance, and the daily ones. `make test` runs these tests too.
.PHONY: test-recovery

test-recovery: deps test-tools
	$(END_TO_END) -v ./tests/recovery
