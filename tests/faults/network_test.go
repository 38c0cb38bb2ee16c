//go:build linux

package faults

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/netns"
	"github.com/berth/berth/tests/internal/rig"
)

// echoAddress is a server on the internet.
const echoAddress = "11.0.2.2:8000"

// world returns a daemon with a cluster, that cluster's namespace, and another machine on the same internet.
func world(t *testing.T) (internet *rig.Internet, d *rig.Daemon, inside *netns.Namespace, far *rig.Host) {
	t.Parallel()
	internet = rig.NewInternet(t)
	d, far = internet.Connect(rig.NewHost(t)).Serve("publicNames: [11.0.1.2]"), internet.Connect(rig.NewHost(t))
	d.Create("demo")
	inside, err := netns.OfProcess(rig.PIDs(d.Object("demo"))[0])
	rig.Check(t, err)
	t.Cleanup(inside.Close)
	echo(far.Listen(echoAddress))
	return internet, d, inside, far
}

func echo(listener net.Listener) {
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
}

// exchange sends a huge object's worth to an echo, and reads it back.
func exchange(from *netns.Namespace, address string, patience time.Duration) error {
	return from.Do(func() error {
		conn, err := net.DialTimeout("tcp", address, patience)
		if err != nil {
			return err
		}
		defer conn.Close()
		var ways errgroup.Group
		ways.Go(func() error { return conn.SetDeadline(time.Now().Add(patience)) })
		ways.Go(func() error { _, err := conn.Write(make([]byte, huge)); return err })
		ways.Go(func() error { _, err := io.CopyN(io.Discard, conn, huge); return err })
		return ways.Wait()
	})
}

func changeRules(h *rig.Host, change func(*nftables.Conn)) {
	h.T.Helper()
	conn, err := nftables.New(nftables.WithNetNSFd(h.FD()))
	rig.Check(h.T, err)
	change(conn)
	rig.Check(h.T, conn.Flush())
}

func dropAll(conn *nftables.Conn, table *nftables.Table, name string, hook *nftables.ChainHook) {
	conn.AddChain(&nftables.Chain{
		Table: conn.AddTable(table), Name: name, Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: nftables.ChainPriorityFilter,
		Policy: new(nftables.ChainPolicyDrop),
	})
}

func TestNarrowUplinkThatSaysNothing(t *testing.T) {
	internet, d, inside, far := world(t)
	for i := 1; i <= 2; i++ {
		internet.Output(internet.Command("ip", "route", "replace", fmt.Sprintf("11.0.%d.0/24", i), "dev", fmt.Sprint("wan", i), "mtu", "lock", "1280"))
	}
	changeRules(internet.Host, func(conn *nftables.Conn) {
		dropAll(conn, &nftables.Table{Name: "mute", Family: nftables.TableFamilyIPv4}, "output", nftables.ChainHookOutput)
	})
	echo(d.Listen(":8000"))
	if !rig.Reaches(far.Namespace, "11.0.1.2:8000") || exchange(far.Namespace, "11.0.1.2:8000", 2*time.Second) == nil {
		t.Fatal("the path is cut, or carries another program's large packets")
	}

	demo := d.Reach("demo")
	demo.Host = far
	maps := configMaps(demo.Config())
	ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
	defer cancel()
	rig.Check(t, put(ctx, maps, "huge", huge))
	if got, err := maps.Get(ctx, "huge", metav1.GetOptions{}); err != nil || len(got.BinaryData["noise"]) != huge {
		t.Errorf("the object is not read back: %v", err)
	}
	// This is the way of a webhook's call, and of all that a guest sends.
	rig.Check(t, exchange(inside, echoAddress, rig.Patience))
}

func TestAnotherToolChangesTheFirewall(t *testing.T) {
	_, d, inside, _ := world(t)
	lan := rig.NewHost(t)
	d.Cable("lan", "192.168.7.2/24", lan, "192.168.7.1/24")
	lan.RouteVia("192.168.7.2")
	echo(lan.Listen(":8000"))
	echo(d.Listen(":8000"))
	apiServer := netip.MustParsePrefix(d.Object("demo").Status.Subnet).Addr().Next().Next().String() + ":6443"
	for _, way := range []struct {
		from *netns.Namespace
		to   string
	}{{inside, "192.168.7.1:8000"}, {inside, "192.168.7.2:8000"}, {lan.Namespace, apiServer}} {
		if !rig.Reaches(d.Namespace, way.to) {
			t.Fatalf("nothing listens at %s", way.to)
		}
		_, stop := flood(1, func(context.Context, int, int) error {
			if time.Sleep(20 * time.Millisecond); rig.Reaches(way.from, way.to) {
				t.Errorf("%s was reached through the fence", way.to)
			}
			return nil
		})
		defer stop()
	}
	awaitInternet := func() {
		t.Helper()
		rig.Eventually(t, func() error { return exchange(inside, echoAddress, time.Second) })
	}

	changeRules(d.Host, (*nftables.Conn).FlushRuleset)
	awaitInternet()
	rig.Contains(t, d.Fails(d.Command(rig.Binary(), "doctor")).Stdout, "another program flushed or changed the nftables table")

	changeRules(d.Host, func(conn *nftables.Conn) {
		dropAll(conn, &nftables.Table{Name: "berth-" + d.Status.Appliance, Family: nftables.TableFamilyINet}, "forward", nftables.ChainHookForward)
	})
	d.Output(d.Command("sh", "-c", "echo 0 | tee /proc/sys/net/ipv4/conf/*/forwarding"))
	awaitInternet()

	// No rule of Berth's can outrank another table's.
	changeRules(d.Host, func(conn *nftables.Conn) {
		dropAll(conn, &nftables.Table{Name: "filter", Family: nftables.TableFamilyIPv4}, "FORWARD", nftables.ChainHookForward)
	})
	rig.Contains(t, d.Fails(d.Command(rig.Binary(), "doctor")).Stdout, "the chain filter FORWARD drops forwarded packets")
	d.Reach("demo").Kubectl("get", "namespaces")
}
