//go:build linux

// Package hostalloc shares a host's user ids, subnets and ports among the appliances on it, through one locked file.
package hostalloc

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/netns"
)

// HostDir holds the file on every host.
const HostDir = "/var/lib/berth-host"

const (
	format = 1
	// firstUser starts a range that neither distributions nor container runtimes hand out.
	firstUser     = 0x70000000
	usersPerClaim = 1 << 16
)

// Claim is one appliance's share of the host.
type Claim struct {
	Appliance string `json:"appliance"`
	StateDir  string `json:"stateDir"`
	// FirstUser starts a block of 65536 user ids.
	FirstUser int              `json:"firstUser"`
	Range     netip.Prefix     `json:"range"`
	Ports     config.PortRange `json:"ports"`
}

type file struct {
	Format int     `json:"format"`
	Claims []Claim `json:"claims"`
}

// Make records a claim in dir. Of wanted's range and ports, those that are set must be free, and the others are
// picked: what the appliance had before, if it can. Claims for which gone is true are dropped.
func Make(ctx context.Context, dir string, wanted Claim, host netns.Host, gone func(Claim) bool) (Claim, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return Claim{}, fmt.Errorf("make the directory of the host's allocations: %w", err)
	}
	lock := flock.New(filepath.Join(dir, "lock"))
	if _, err := lock.TryLockContext(ctx, 20*time.Millisecond); err != nil {
		return Claim{}, fmt.Errorf("lock the host's allocations: %w", err)
	}
	defer lock.Close()

	path := filepath.Join(dir, "claims.json")
	all, err := read(path)
	if err != nil {
		return Claim{}, err
	}
	var before Claim
	var others []Claim
	for _, claim := range all {
		if claim.Appliance == wanted.Appliance {
			before = claim
		} else if !gone(claim) {
			others = append(others, claim)
		}
	}
	if before.StateDir != "" && !sameDir(before.StateDir, wanted.StateDir) && !gone(before) {
		return Claim{}, fmt.Errorf("%s is a copy of %s, and one host can run only one of them: move the other away, or start this one on another host",
			wanted.StateDir, before.StateDir)
	}
	claim, err := choose(wanted, before, others, host)
	if err != nil || claim == before && len(all) == len(others)+1 {
		return claim, err
	}
	text, err := json.MarshalIndent(file{Format: format, Claims: append(others, claim)}, "", "  ")
	if err == nil {
		err = renameio.WriteFile(path, text, 0o644, renameio.WithTempDir(dir))
	}
	if err != nil {
		return Claim{}, fmt.Errorf("record this appliance's user ids, subnets and ports: %w", err)
	}
	return claim, nil
}

func sameDir(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return a == b || errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

func read(path string) ([]Claim, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("read the host's allocations: %w", err)
	}
	var found file
	err = json.Unmarshal(text, &found)
	if found.Format > format {
		return nil, fmt.Errorf("%s has format %d and this Berth knows formats up to %d: run the newer Berth that wrote it", path, found.Format, format)
	} else if err != nil {
		return nil, fmt.Errorf("%s is damaged (%w): stop every Berth on this host and remove it", path, err)
	}
	return found.Claims, nil
}

func choose(claim, before Claim, others []Claim, host netns.Host) (Claim, error) {
	claim.FirstUser = cmp.Or(before.FirstUser, firstUser)
	for slices.ContainsFunc(others, func(other Claim) bool { return other.FirstUser == claim.FirstUser }) {
		claim.FirstUser += usersPerClaim
	}
	var errRange, errPorts error
	claim.Range, errRange = pick("network.range", claim.Range, before.Range, defaultRanges(), func(candidate netip.Prefix) string {
		if network, overlaps := host.Overlap(candidate); overlaps {
			return "the host's network " + network.String()
		}
		for _, other := range others {
			if other.Range.Overlaps(candidate) {
				return fmt.Sprintf("%s, which the Berth in %s has", other.Range, other.StateDir)
			}
		}
		return ""
	})
	claim.Ports, errPorts = pick("network.ports", claim.Ports, before.Ports, defaultPorts(), func(candidate config.PortRange) string {
		for _, other := range others {
			if other.Ports.First <= candidate.Last && candidate.First <= other.Ports.Last {
				return fmt.Sprintf("%s, which the Berth in %s has", other.Ports, other.StateDir)
			}
		}
		return ""
	})
	return claim, cmp.Or(errRange, errPorts)
}

// pick returns the configured value, or else the first free one. conflict names what a candidate overlaps.
func pick[T comparable](setting string, configured, before T, defaults []T, conflict func(T) string) (T, error) {
	var unset T
	if configured != unset {
		if with := conflict(configured); with != "" {
			return unset, fmt.Errorf("%s %v overlaps %s: choose another, or remove the setting to let Berth pick", setting, configured, with)
		}
		return configured, nil
	}
	for _, candidate := range append([]T{before}, defaults...) {
		if candidate != unset && conflict(candidate) == "" {
			return candidate, nil
		}
	}
	return unset, fmt.Errorf("every default for %s is taken, the first by %s: set it to a free one", setting, conflict(defaults[0]))
}

// defaultRanges ends outside 10.0.0.0/8, for hosts that have a route to all of that.
func defaultRanges() (ranges []netip.Prefix) {
	for _, run := range []struct{ first, from, to byte }{{10, 100, 199}, {172, 24, 31}, {100, 96, 127}} {
		for second := run.from; second <= run.to; second++ {
			ranges = append(ranges, netip.PrefixFrom(netip.AddrFrom4([4]byte{run.first, second}), 16))
		}
	}
	return ranges
}

// defaultPorts stays below the ports that the kernel gives to outgoing connections.
func defaultPorts() []config.PortRange {
	ranges := []config.PortRange{{First: 20000, Last: 23999}}
	for first := 24000; first+250 <= 32768; first += 250 {
		ranges = append(ranges, config.PortRange{First: first, Last: first + 249})
	}
	return ranges
}
