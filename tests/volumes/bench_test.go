//go:build linux

package volumes

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/tests/internal/rig"
)

// BenchmarkVolumes compares a volume with a local one on the same node, and with a bare link on the same path.
func BenchmarkVolumes(b *testing.B) {
	for _, roundTrip := range []time.Duration{0, 20 * time.Millisecond} {
		b.Run(roundTrip.String(), func(b *testing.B) { benchmarkAt(b, roundTrip) })
	}
}

func benchmarkAt(b *testing.B, roundTrip time.Duration) {
	a, host := appliance{rig.NewHost(b), "11.0.1.2", b.TempDir()}, rig.NewHost(b)
	if roundTrip == 0 {
		a.Cable("wan", a.address+"/24", host, "11.0.1.3/24")
	} else {
		a.LongCable("wan", a.address+"/24", host, "11.0.1.3/24", roundTrip)
	}
	host.RouteVia(a.address)
	a.Serve(fmt.Sprintf("links: {addresses: [%s]}\nvolumes: {dir: %q, rate: 10Gi}", a.address, a.volumesDir))
	c, machine := a.Create("web"), rig.NewMachine(host)
	loadImage(c)
	c.Join(machine, "desk")
	remote, local := startDatabase(c, "remote", kube.VolumeClass), startDatabase(c, "local", kube.LocalClass)
	for _, db := range []*database{remote, local} {
		db.awaitNext(map[string]*rig.Machine{"desk": machine})
		db.Output(db.client("pgbench", "--initialize", "--quiet", "--scale=8", "--init-steps=dtGvp"))
		db.Output(db.client("psql", "--command=CHECKPOINT"))
	}

	rounds := map[string][]float64{}
	for b.Loop() {
		bare, baseline := measureLink(a, host), local.measure()
		for unit, value := range remote.measure() {
			subject := unit[:strings.LastIndex(unit, "-")]
			figures := map[string]float64{unit: value, subject + "-local" + unit[len(subject):]: baseline[unit], subject + "-of-local": value / baseline[unit]}
			if speed, measured := bare[unit]; measured {
				figures[subject+"-link-MB/s"], figures[subject+"-of-link"] = speed, value/speed
			} else if strings.HasSuffix(unit, "-ms") && roundTrip > 0 {
				figures[subject+"-more-round-trips"] = (value - baseline[unit]) / 1000 / roundTrip.Seconds()
			}
			for unit, value := range figures {
				rounds[unit] = append(rounds[unit], value)
			}
		}
	}
	b.ReportMetric(0, "ns/op")
	for unit, values := range rounds {
		b.ReportMetric(rig.Median(values), unit)
	}
}

// measure returns figures by their subject and unit, such as write-MB/s.
func (db *database) measure() (figures map[string]float64) {
	rig.Check(db.T, json.Unmarshal([]byte(db.Kubectl("exec", db.pod.Name, "--", "/program", "measure", "/data")), &figures))
	for _, clients := range []string{"1", "8"} {
		var tps float64
		_, report, _ := strings.Cut(db.Output(db.client("pgbench", "--no-vacuum", "--time=5", "--client", clients)), "tps = ")
		_, err := fmt.Sscan(report, &tps)
		rig.Check(db.T, err)
		figures["pgbench"+clients+"-tps"] = tps
	}
	return figures
}
