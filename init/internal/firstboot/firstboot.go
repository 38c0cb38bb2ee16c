// Package firstboot finds a machine's cloud-init seed, reads it, keeps the last one that was good, and passes its
// changes on to the daemon's configuration.
//
// PID 1 uses it in three steps:
//
//	seed, err := firstboot.Find(host)   // local disks and firmware only
//	data, err := seed.Read(ctx, online) // calls online if it needs the network
//	outcome := firstboot.Settle(dir, data, err)
package firstboot

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/netconfig"
)

// ErrNoSeed means that nothing offers first-boot data. A disk that is slow to appear still may.
var ErrNoSeed = errors.New("no first-boot data was found: add a #cloud-config with `berth image seed`, or attach a disk labelled cidata")

// Host says where to look.
type Host struct {
	// Root holds proc, sys and dev. Empty means "/".
	Root string
	// BootDisk is the kernel's name for the disk that the image runs from, such as "vda". Of the partitions
	// named berth-seed, only that disk's counts. Empty means any.
	BootDisk string
}

// Seed is first-boot data that was found and is not yet read.
type Seed struct {
	// Source says in words where the data is.
	Source string
	// Device is the disk or partition that holds it, such as /dev/vdb. It is empty for a URL.
	Device string
	// Trusted, if set before Read, is the configuration in force. A seed that differs must be signed by one of its keys.
	Trusted *Data

	files    map[string][]byte // of the disk, by path
	boot     bootOptions
	warnings []string
}

// Data is what a seed says.
type Data struct {
	Source string
	// Config is never nil. The host name and the keys of meta-data are merged into it.
	Config *config.Config
	// Settings are those of Config that the seed writes, as JSON.
	Settings json.RawMessage
	// Network is nil if the seed has no network-config.
	Network  *netconfig.Config
	Files    config.Files
	Warnings []string

	// whole is set if the first release stored this data: it is the whole configuration, with that release's defaults.
	whole json.RawMessage
}

// Online brings the network up as the seed's local part asks, where nil is the default, and waits for it.
type Online func(ctx context.Context, network *netconfig.Config) error

// Find returns the seed that takes precedence, or ErrNoSeed. It uses no network, mounts nothing and does not wait
// for disks, so it can be called again when one appears.
//
// First is a URL on the kernel's command line, then one in SMBIOS, a cidata disk, a ConfigDrive, and the image's own
// partition. A URL's files replace those of the best disk, whose network-config is how the URL is reached.
func Find(host Host) (*Seed, error) {
	host.Root = cmp.Or(host.Root, "/")
	boot := host.bootOptions()
	seed, err := host.bestDisk()
	switch {
	case err != nil && boot.url() == "":
		return nil, err
	case err != nil:
		seed = &Seed{Source: boot.source, files: map[string][]byte{}}
		if !errors.Is(err, ErrNoSeed) {
			seed.warnings = []string{err.Error()}
		}
	case boot.url() != "":
		seed.Source, seed.Device = boot.source, ""
	}
	seed.boot = boot
	return seed, nil
}

// Read parses the seed. Before the first URL that it has to fetch, it calls online, once. It then tries
// a server that does not answer again until ctx ends, so give it a deadline.
func (s *Seed) Read(ctx context.Context, online Online) (*Data, error) {
	r := reading{seed: s, data: Data{Source: s.Source}, fetcher: fetcher{online: online, webOnly: s.Trusted != nil}}
	if err := r.read(ctx); err != nil {
		return nil, fmt.Errorf("%s: %w", s.Source, err)
	}
	return &r.data, nil
}

// Files returns the seed's files by path, for seedfs.Write to copy to the seed partition of another disk.
// A URL's files are not among them: the copy fetches them too.
func (s *Seed) Files() map[string][]byte { return s.files }
