# n0's programs for iroh, built from their crates: dumbpipe for the images and the tests, and what only the tests need.

IROH_WORK := .tools/iroh
IROH_CACHE := $(or $(BERTH_CACHE_DIR),/var/cache/berth)
DUMBPIPE_RELEASE := $(shell image/iroh/build.sh release)
DUMBPIPE_CACHED := $(IROH_CACHE)/dumbpipe/$(DUMBPIPE_RELEASE)/dumbpipe
IROH_TOOLS_CACHED := $(addprefix $(IROH_CACHE)/iroh-tools/,iroh-relay stand-in)

.PHONY: dumbpipe iroh-tools

dumbpipe: $(DUMBPIPE_CACHED)

iroh-tools: dumbpipe $(IROH_TOOLS_CACHED) reference-pds
	tests/iroh/dialler/install

$(IROH_WORK)/dumbpipe: $(addprefix image/iroh/,Cargo.toml Cargo.lock build.sh)
	image/iroh/build.sh dumbpipe

$(IROH_WORK)/iroh-relay $(IROH_WORK)/stand-in &: $(IROH_WORK)/dumbpipe tests/iroh/standin/main.rs
	image/iroh/build.sh tools

# A download that was there leaves checksums, which this program would not match.
$(DUMBPIPE_CACHED): $(IROH_WORK)/dumbpipe
	install -D $< $@.new
	rm -f $(@D)/SHA256SUMS
	mv $@.new $@

$(IROH_TOOLS_CACHED): $(IROH_CACHE)/iroh-tools/%: $(IROH_WORK)/%
	install -D $< $@.new
	mv $@.new $@

guest: dumbpipe

out/berth.raw $(GUEST_WORK)/guest.qcow2: $(IROH_WORK)/dumbpipe
