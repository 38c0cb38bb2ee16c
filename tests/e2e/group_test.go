//go:build linux

package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestGroup(t *testing.T) {
	t.Parallel()
	g := rig.NewGroup(t)
	first := g.Hosts[0].Serve(g.Config(0, ""))

	t.Log("an appliance with another key, or of another group, is refused")
	stranger := strings.Replace(g.Config(1, ""), g.KeyFile, g.Hosts[1].File(strings.Repeat("0", 64)), 1)
	g.Hosts[1].Fails(g.Hosts[1].Command(rig.Binary(), "serve", "--config", g.Hosts[1].File(stranger)), "the same key")
	second := g.Hosts[1].Serve(g.Config(1, "maxClusters: 0"))
	second.BerthFails("config apply "+second.File(strings.Replace(g.Config(1, ""), "rack", "other", 1)), "belongs to the group rack")

	t.Log("a new cluster goes where there is room, and both appliances serve and manage it")
	viaSecond := second.Create("demo", "--owner", "did:web:owner.test")
	viaFirst, made := first.Reach("demo"), first.Object("demo")
	if made.Status.Appliance != first.Status.Appliance || !strings.Contains(viaSecond.Config().Host, "192.168.7.11") {
		t.Fatalf("the cluster is on %s, and reached at %s", made.Status.Appliance, viaSecond.Config().Host)
	}
	viaSecond.Kubectl("create", "secret", "generic", "kept", "--from-literal", "a=b")
	first.BerthFails("cluster create demo --owner did:web:owner.test", "already exists")
	second.BerthFails("cluster logs demo", "runs on appliance "+first.Status.Appliance+" at 192.168.7.10")
	lost := first.Reach("demo")
	serials := strings.Split(strings.TrimSpace(second.Berth("cluster", "credentials", "demo")), "\n")
	revoke := "cluster revoke demo " + strings.Fields(serials[len(serials)-1])[0]

	t.Log("a revocation fails while the holder keeps its lease and cannot follow it")
	jam := g.Provider.Database("berth_group_rack")
	_, err := jam.Exec(t.Context(), `BEGIN; LOCK denies`)
	rig.Check(t, err)
	second.BerthFails(revoke, "has not confirmed it", first.Status.Appliance)
	rig.Check(t, jam.Close(t.Context()))
	second.Berth(strings.Fields(revoke)...)
	isRevoked(lost)

	t.Log("when an appliance dies, the other takes its cluster over")
	writer := viaSecond.StartWriter()
	writer.AwaitMore()
	first.Kill()
	second.AwaitTakeover(viaSecond)
	writer.AwaitMore()
	rig.Contains(t, viaSecond.Kubectl("get", "secret", "kept", "-o", "yaml"), "a: Yg==")
	rig.Contains(t, second.Berth("status"), first.Status.Appliance+" at 192.168.7.10 is away")
	first = first.Serve("")
	first.AwaitNoMembers(made.Status.Instance)
	viaFirst.Kubectl("get", "secret", "kept")

	t.Log("one that is cut off from the database stops serving, and writes nothing when it is back")
	other := viaFirst.StartWriter()
	other.AwaitMore()
	g.Plug(1, false)
	first.AwaitTakeover(viaFirst)
	viaSecond.Fails(viaSecond.KubectlCommand("create", "configmap", "stale"), "lease has expired")
	other.AwaitMore()
	g.Plug(1, true)
	second.AwaitNoMembers(made.Status.Instance)
	writer.AwaitMore()
	writer.CheckKept()
	other.CheckKept()
	viaSecond.Fails(viaSecond.KubectlCommand("get", "configmap", "stale"), "not found")
	isRevoked(lost)
	if now := second.Object("demo"); now.Status.Appliance != first.Status.Appliance || now.Phase() != api.PhaseReady {
		t.Errorf("in the end the cluster is %s on %s", now.Phase(), now.Status.Appliance)
	}

	second.Berth("cluster", "delete", "demo", "--wait")
	if left := g.Provider.Count("postgres", `SELECT count(*) FROM pg_database WHERE datname LIKE 'cluster%'`); left != 0 {
		t.Errorf("%d databases of the deleted cluster are left", left)
	}
	if _, err := os.Stat(filepath.Join(first.State, "clusters", made.Status.Instance)); err == nil {
		t.Error("the deleted cluster's files are left")
	}
}

// BenchmarkTakeover compares the time from an appliance's death to its cluster's first write elsewhere with that of a creation.
func BenchmarkTakeover(b *testing.B) {
	g := rig.NewGroup(b)
	holder, next := g.Hosts[0].Serve(g.Config(0, "")), g.Hosts[1].Serve(g.Config(1, "maxClusters: 0"))
	began := time.Now()
	holder.Create("demo")
	creation, slowest := time.Since(began), time.Duration(0)
	for b.Loop() {
		cluster := next.Reach("demo")
		began := time.Now()
		holder.Kill()
		next.AwaitTakeover(cluster)
		slowest = max(slowest, time.Since(began))
		holder, next = next, holder.Serve("")
	}
	b.ReportMetric(slowest.Seconds(), "s/slowest")
	b.ReportMetric(slowest.Seconds()/creation.Seconds(), "creations")
}
