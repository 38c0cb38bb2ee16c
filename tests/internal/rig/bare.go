//go:build linux && vm

package rig

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"testing"
	"time"

	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/netns"
)

// BareGuests returns a function that times one boot with no daemon, market or link.
func BareGuests(b *testing.B, memory int64) func() time.Duration {
	id, subnets, log := fmt.Sprintf("%08x", uint32(time.Now().UnixNano())), netip.MustParsePrefix("10.250.0.0/23"), slog.New(slog.DiscardHandler)
	root, err := process.RootGroup()
	Check(b, err)
	fabric, err := netns.OpenFabric(id, subnets, nil, log)
	Check(b, err)
	group, changed := root.Child("berth-test-"+id), make(chan struct{}, 16)
	guests, err := qemu.Open(qemu.Options{
		Dir: b.TempDir(), Cache: programs.Cache(cacheDir()), Group: group, Fabric: fabric, Range: subnets,
		FirstUser: 0x6f000000, Program: Binary(), Log: log,
		Handler: func(string) http.Handler { return http.NotFoundHandler() },
		Changed: func(string) {
			select {
			case changed <- struct{}{}:
			default:
			}
		},
	})
	Check(b, err)
	b.Cleanup(func() { Check(b, cmp.Or(guests.Close(), fabric.Close(), group.Remove())) })
	_, err = guests.Configure(b.Context(), qemu.Settings{})
	Check(b, err)
	return func() time.Duration {
		began := time.Now()
		spec := qemu.Spec{ID: "bare", CPUs: 1, Memory: memory, Disk: 10 << 30, UserData: []byte("#cloud-config\nbootcmd: [echo bare >/run/guest-fqdn]\n")}
		Check(b, guests.Start(b.Context(), spec))
		defer func() { Check(b, guests.Destroy(spec.ID)) }()
		for ; ; <-changed {
			if status, _ := guests.Get(spec.ID); status.End != nil {
				b.Fatalf("the bare guest ended: %+v", status.End)
			} else if status.Address != "" && status.HostKeys != nil {
				return time.Since(began)
			}
		}
	}
}
