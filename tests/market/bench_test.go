//go:build linux && vm

package market

import (
	"fmt"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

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
	b.ReportMetric(rig.Median(times), "ms-to-receipt")
}

// BenchmarkHeld measures from the receipt to Held, in turn with a boot of the same guest that only reports.
func BenchmarkHeld(b *testing.B) {
	h := rig.NewHost(b)
	h.Serve("")
	h.Berth("market", "up", "--wait")
	bareBoot := rig.BareGuests(b, 512<<20)
	var held, bare, ratios []float64
	for i := 0; b.Loop(); i++ {
		deal := h.Rent(fmt.Sprint("timed-", i)).Contract
		h.Berth("vm", "release", fmt.Sprint("timed-", i))
		held, bare = append(held, deal.HeldAt.Sub(deal.ReceiptAt.Time).Seconds()), append(bare, bareBoot().Seconds())
		ratios = append(ratios, held[i]/bare[i])
	}
	b.ReportMetric(rig.Median(held), "s-to-held")
	b.ReportMetric(rig.Median(bare), "s-bare")
	b.ReportMetric(rig.Median(ratios), "times-bare")
}
