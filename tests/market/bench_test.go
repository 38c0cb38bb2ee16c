//go:build linux && vm

package market

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/netns"
	"github.com/berth/berth/tests/internal/rig"
)

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// BenchmarkReceipt measures from the choice of an RFP's key to its verified receipt.
func BenchmarkReceipt(b *testing.B) {
	h := rig.NewHost(b)
	h.Serve("")
	h.Berth("market", "up", "--wait")
	var times []float64
	for b.Loop() {
		h.Berth("vm", "rent", "timed", "--memory", "512M", "--wait=false")
		deal := h.AwaitVM("timed", func(s api.ComputeContractStatus) bool { return s.Contract.ReceiptAt != nil }).Contract
		times = append(times, deal.ReceiptAt.Sub(deal.RequestedAt.Time).Seconds()*1000)
		h.Berth("vm", "release", "timed")
	}
	b.ReportMetric(median(times), "ms-to-receipt")
}

// BenchmarkHeld measures from the receipt to Held, in turn with a boot of the same guest that only reports.
func BenchmarkHeld(b *testing.B) {
	h := rig.NewHost(b)
	h.Serve("")
	h.Berth("market", "up", "--wait")
	bareBoot := bareGuests(b)
	var held, bare, ratios []float64
	for i := 0; b.Loop(); i++ {
		deal := h.Rent(fmt.Sprint("timed-", i)).Contract
		h.Berth("vm", "release", fmt.Sprint("timed-", i))
		held, bare = append(held, deal.HeldAt.Sub(deal.ReceiptAt.Time).Seconds()), append(bare, bareBoot().Seconds())
		ratios = append(ratios, held[i]/bare[i])
	}
	b.ReportMetric(median(held), "s-to-held")
	b.ReportMetric(median(bare), "s-bare")
	b.ReportMetric(median(ratios), "times-bare")
}

// bareGuests returns a function that times one boot with no daemon, market or link.
func bareGuests(b *testing.B) func() time.Duration {
	id, subnets, log := fmt.Sprintf("%08x", uint32(time.Now().UnixNano())), netip.MustParsePrefix("10.250.0.0/23"), slog.New(slog.DiscardHandler)
	root, err := process.RootGroup()
	rig.Check(b, err)
	fabric, err := netns.OpenFabric(id, subnets, nil, log)
	rig.Check(b, err)
	group, changed := root.Child("berth-test-"+id), make(chan struct{}, 16)
	guests, err := qemu.Open(qemu.Options{
		Dir: b.TempDir(), Cache: programs.Cache(cmp.Or(os.Getenv("BERTH_CACHE_DIR"), "/var/cache/berth")), Group: group, Fabric: fabric, Range: subnets,
		FirstUser: 0x6f000000, Program: rig.Binary(), Log: log,
		Handler: func(string) http.Handler { return http.NotFoundHandler() },
		Changed: func(string) {
			select {
			case changed <- struct{}{}:
			default:
			}
		},
	})
	rig.Check(b, err)
	b.Cleanup(func() { rig.Check(b, cmp.Or(guests.Close(), fabric.Close(), group.Remove())) })
	_, err = guests.Configure(b.Context(), qemu.Settings{})
	rig.Check(b, err)
	return func() time.Duration {
		began := time.Now()
		spec := qemu.Spec{ID: "bare", CPUs: 1, Memory: 512 << 20, Disk: 10 << 30, UserData: []byte("#cloud-config\nbootcmd: [echo bare >/run/guest-fqdn]\n")}
		rig.Check(b, guests.Start(b.Context(), spec))
		defer func() { rig.Check(b, guests.Destroy(spec.ID)) }()
		for ; ; <-changed {
			if status, _ := guests.Get(spec.ID); status.End != nil {
				b.Fatalf("the bare guest ended: %+v", status.End)
			} else if status.Address != "" && status.HostKeys != nil {
				return time.Since(began)
			}
		}
	}
}
