//go:build linux && vm

package nodes

import (
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/tests/internal/rig"
)

// BenchmarkApplyToRunning times a Job on an empty cluster, step by step, in turn with a boot of the same guest that only reports.
func BenchmarkApplyToRunning(b *testing.B) {
	h := rig.NewHost(b)
	h.Serve("nodes: {hold: 1s}")
	h.ShowGuests()
	h.Berth("market", "up", "--wait")
	c, bareBoot := cluster{h.Create("web")}, rig.BareGuests(b, 2<<30)
	h.Berth("cluster", "load-image", "web", h.ProbeImage(image))
	figures := map[string][]float64{}
	for b.Loop() {
		began := time.Now()
		c.ApplyFlow(job("sum"))
		awaitRunning(c)
		running, claim := time.Now(), c.Claims()[0].Status
		c.Kubectl("delete", "job", "sum")
		awaitNothingRented(c)

		deal := claim.Contract
		for unit, at := range map[string]time.Time{
			"s-1-request": deal.RequestedAt.Time, "s-2-receipt": deal.ReceiptAt.Time, "s-3-booted": deal.ReportedAt.Time, "s-4-bundle": deal.HeldAt.Time,
			"s-5-kubelet": claim.JoinedAt.Time, "s-6-ready": claim.ReadyAt.Time, "s-7-running": running,
		} {
			figures[unit] = append(figures[unit], at.Sub(began).Seconds())
		}
		bare := bareBoot().Seconds()
		figures["s-bare"], figures["times-bare"] = append(figures["s-bare"], bare), append(figures["times-bare"], running.Sub(began).Seconds()/bare)
	}
	for unit, values := range figures {
		b.ReportMetric(rig.Median(values), unit)
	}
}

// awaitRunning watches, since polling with a command would take the processor from the guest.
func awaitRunning(c cluster) {
	pods, err := c.Client().CoreV1().Pods("default").Watch(c.T.Context(), metav1.ListOptions{TimeoutSeconds: new(int64(600))})
	rig.Check(c.T, err)
	defer pods.Stop()
	for event := range pods.ResultChan() {
		if pod, ok := event.Object.(*core.Pod); ok && pod.Status.Phase == core.PodRunning {
			return
		}
	}
	c.T.Fatalf("no pod runs:\n%s", c.Berth("node", "list"))
}
