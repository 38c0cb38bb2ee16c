//go:build linux

package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// A group is two appliances with a cable between them, and one each to a third host that has their PostgreSQL.
type group struct {
	provider *rig.Daemon
	hosts    [2]*rig.Host
	key      string
}

func newGroup(t testing.TB) *group {
	// Another appliance's server stands for the external one, with a user who has only the documented rights.
	g := &group{provider: rig.NewHost(t).Serve(""), key: filepath.Join(t.TempDir(), "vault.key")}
	g.provider.LendPostgres("secret")
	go forward(g.provider.Listen(":5432"), "/run/berth/"+g.provider.Status.Appliance+"/postgres/.s.PGSQL.5432")
	for i := range g.hosts {
		g.hosts[i] = rig.NewHost(t)
		g.hosts[i].Cable(fmt.Sprint("db", i), fmt.Sprintf("192.168.%d.2/24", i), g.provider.Host, fmt.Sprintf("192.168.%d.1/24", i))
	}
	g.hosts[0].Cable("lan", "192.168.7.10/24", g.hosts[1], "192.168.7.11/24")
	return g
}

func forward(from net.Listener, socket string) {
	for {
		near, err := from.Accept()
		if err != nil {
			return
		}
		go func() {
			defer near.Close()
			if far, err := new(net.Dialer).DialContext(context.Background(), "unix", socket); err == nil {
				go func() { _, _ = io.Copy(far, near); far.Close() }()
				_, _ = io.Copy(near, far)
			}
		}()
	}
}

func (g *group) config(i int, more string) string {
	return fmt.Sprintf("postgres: {url: 'postgres://hired:secret@192.168.%d.1/postgres?sslmode=disable'}\nvault: {keyFile: %q}\n"+
		"publicNames: [192.168.7.1%[1]d]\ngroup: {name: rack, address: 192.168.7.1%[1]d, %[3]s}\n", i, g.key, more)
}

// plug raises or lowers an appliance's cable to the database.
func (g *group) plug(i int, set func(netlink.Link) error) {
	rig.Check(g.provider.T, g.provider.Do(func() error {
		cable, err := netlink.LinkByName(fmt.Sprint("db", i))
		if err != nil {
			return err
		}
		return set(cable)
	}))
}

// awaitTakeover returns when a cluster is Ready on an appliance and takes a write there.
func awaitTakeover(by *rig.Daemon, cluster *rig.Cluster) {
	by.T.Helper()
	rig.Eventually(by.T, func() error {
		if now := by.Object(cluster.Name); now.Status.Appliance != by.Status.Appliance || now.Phase() != api.PhaseReady {
			return fmt.Errorf("the cluster is %s on %s", now.Phase(), now.Status.Appliance)
		}
		return nil
	})
	cluster.Kubectl("annotate", "namespace", "default", "--overwrite", "at="+time.Now().String())
}

func awaitNoMembers(d *rig.Daemon, instance string) {
	d.T.Helper()
	rig.Eventually(d.T, func() error {
		if d.Group().Child(instance).Populated() {
			return fmt.Errorf("appliance %s still runs the cluster's members", d.Status.Appliance)
		}
		return nil
	})
}

func TestGroup(t *testing.T) {
	t.Parallel()
	g := newGroup(t)
	first := g.hosts[0].Serve(g.config(0, ""))

	t.Log("an appliance with another key, or of another group, is refused")
	stranger := strings.Replace(g.config(1, ""), g.key, g.hosts[1].File(strings.Repeat("0", 64)), 1)
	g.hosts[1].Fails(g.hosts[1].Command(rig.Binary(), "serve", "--config", g.hosts[1].File(stranger)), "the same key")
	second := g.hosts[1].Serve(g.config(1, "maxClusters: 0"))
	second.BerthFails("config apply "+second.File(strings.Replace(g.config(1, ""), "rack", "other", 1)), "belongs to the group rack")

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
	jam := g.provider.Database("berth_group_rack")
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
	awaitTakeover(second, viaSecond)
	writer.AwaitMore()
	rig.Contains(t, viaSecond.Kubectl("get", "secret", "kept", "-o", "yaml"), "a: Yg==")
	rig.Contains(t, second.Berth("status"), first.Status.Appliance+" at 192.168.7.10 is away")
	first = first.Serve("")
	awaitNoMembers(first, made.Status.Instance)
	viaFirst.Kubectl("get", "secret", "kept")

	t.Log("one that is cut off from the database stops serving, and writes nothing when it is back")
	other := viaFirst.StartWriter()
	other.AwaitMore()
	g.plug(1, netlink.LinkSetDown)
	awaitTakeover(first, viaFirst)
	viaSecond.Fails(viaSecond.KubectlCommand("create", "configmap", "stale"), "lease has expired")
	other.AwaitMore()
	g.plug(1, netlink.LinkSetUp)
	awaitNoMembers(second, made.Status.Instance)
	writer.AwaitMore()
	writer.CheckKept()
	other.CheckKept()
	viaSecond.Fails(viaSecond.KubectlCommand("get", "configmap", "stale"), "not found")
	isRevoked(lost)
	if now := second.Object("demo"); now.Status.Appliance != first.Status.Appliance || now.Phase() != api.PhaseReady {
		t.Errorf("in the end the cluster is %s on %s", now.Phase(), now.Status.Appliance)
	}

	second.Berth("cluster", "delete", "demo", "--wait")
	if left := g.provider.Count("postgres", `SELECT count(*) FROM pg_database WHERE datname LIKE 'cluster%'`); left != 0 {
		t.Errorf("%d databases of the deleted cluster are left", left)
	}
	if _, err := os.Stat(filepath.Join(first.State, "clusters", made.Status.Instance)); err == nil {
		t.Error("the deleted cluster's files are left")
	}
}

// BenchmarkTakeover compares the time from an appliance's death to its cluster's first write elsewhere with that of a creation.
func BenchmarkTakeover(b *testing.B) {
	g := newGroup(b)
	holder, next := g.hosts[0].Serve(g.config(0, "")), g.hosts[1].Serve(g.config(1, "maxClusters: 0"))
	began := time.Now()
	holder.Create("demo")
	creation, slowest := time.Since(began), time.Duration(0)
	for b.Loop() {
		cluster := next.Reach("demo")
		began := time.Now()
		holder.Kill()
		awaitTakeover(next, cluster)
		slowest = max(slowest, time.Since(began))
		holder, next = next, holder.Serve("")
	}
	b.ReportMetric(slowest.Seconds(), "s/slowest")
	b.ReportMetric(slowest.Seconds()/creation.Seconds(), "creations")
}
