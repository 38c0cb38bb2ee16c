package bench

import (
	"testing"
	"time"

	"github.com/berth/berth/tests/internal/rig"
)

// settleTime lets members that have just started come to rest, so that they take nothing from the next figure.
const settleTime = 3 * time.Second

// timeCreate counts two commands and a write: the creation, the kubeconfig and the first object.
func timeCreate(d *rig.Daemon, name string) (cluster *rig.Cluster, seconds float64) {
	seconds = rig.Seconds(func() {
		cluster = d.Create(name)
		rig.Check(d.T, create(d.T.Context(), configMaps(cluster.Config()), "first"))
	})
	return cluster, seconds
}

// timeWake also puts the cluster to sleep, before and after.
func timeWake(cluster *rig.Cluster) float64 {
	cluster.Berth("cluster", "sleep", cluster.Name)
	defer cluster.Berth("cluster", "sleep", cluster.Name)
	maps := configMaps(cluster.Config())
	return rig.Seconds(func() { rig.Check(cluster.T, read(cluster.T.Context(), maps)) })
}

func starts(b *testing.B, r *report) {
	withSpare := r.row("Create to the first write, with a spare", "s", "a bare apiserver's start")
	cold := r.row("Create to the first write, with none", "s", "a bare apiserver's start")
	wake := r.row("Wake to the first answer", "s", "a bare apiserver's restart")
	host := rig.NewHost(b)
	host.Spares = true
	d, plain := host.Serve(""), rig.NewHost(b).Serve("")
	for range rounds(b) {
		d.AwaitSpares(1)
		time.Sleep(settleTime)
		bare := rig.NewStock(b).OnEtcd()
		start, restart := bare.StartAPIServer(), bare.RestartAPIServer()
		bare.Stop()

		cluster, seconds := timeCreate(plain, "timed")
		cold.add(seconds, start)
		time.Sleep(settleTime)
		wake.add(timeWake(cluster), restart)
		plain.Berth("cluster", "delete", "timed", "--wait")

		_, seconds = timeCreate(d, "timed")
		withSpare.add(seconds, start)
		d.Berth("cluster", "delete", "timed", "--wait")
	}
}
