//go:build linux

package podnet

import (
	"bytes"
	"encoding/json"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/berth/berth/components/mesh"
	"github.com/berth/berth/internal/nft"
)

func TestRules(t *testing.T) {
	a, b := plugPod(t, 2, "10.42.1.4", "10.42.1.99", "10.42.2.9", "192.0.2.77"), plugPod(t, 3)
	plugPod(t, 4)
	far := plug(t, mesh.Device, "10.42.1.1", "10.42.0.0/16", "10.42.2.2")
	// An uplink may well be called veth something.
	world := plug(t, "veth0", "192.0.2.1", "0.0.0.0/0", "192.0.2.2", "10.42.2.8", "10.42.2.2", "10.43.0.9")
	network := prepare(t)

	for _, p := range []probe{
		{b, "10.42.1.3", a, "10.42.1.2"}, {a, "10.42.1.2", far, "10.42.2.2"}, {far, "10.42.2.2", b, "10.42.1.3"},
		{a, "10.42.1.2", onNode, DNSAddress}, {a, "10.42.1.2", onNode, "198.18.255.254"},
		{onNode, "10.42.1.1", onNode, "198.18.255.254"}, {onNode, "10.42.1.1", a, "10.42.1.2"}, {world, "192.0.2.2", onNode, "192.0.2.1"},
	} {
		p.passes(t, p.source)
	}
	probe{a, "10.42.1.2", world, "192.0.2.2"}.passes(t, "192.0.2.1")
	var site net.Listener
	must(t, world(func() (err error) { site, err = net.Listen("tcp4", "192.0.2.2:80"); return err }))
	defer site.Close()
	must(t, a(func() error {
		conn, err := net.DialTimeout("tcp4", "192.0.2.2:80", patience)
		if err == nil {
			err = conn.Close()
		}
		return err
	}))

	forbidden := []probe{
		{a, "10.42.1.4", far, "10.42.2.2"}, {a, "10.42.1.99", onNode, "10.42.1.1"}, {a, "10.42.2.9", onNode, DNSAddress}, {a, "192.0.2.77", world, "192.0.2.2"},
		{world, "192.0.2.2", onNode, DNSAddress}, {world, "192.0.2.2", onNode, "198.18.255.254"}, {world, "192.0.2.2", onNode, "10.42.1.1"},
		{world, "192.0.2.2", b, "10.42.1.3"}, {world, "10.42.2.8", onNode, "192.0.2.1"}, {b, "10.42.1.3", world, "10.43.0.9"},
	}
	for _, p := range forbidden {
		p.isDropped(t)
	}
	must(t, nft.Replace(nft.Table{Name: nodeTable}))
	for _, p := range forbidden {
		p.passes(t, p.source)
	}

	must(t, network.Refresh())
	must(t, netlink.LinkDel(named(mesh.Device)))
	probe{b, "10.42.1.3", world, "10.42.2.2"}.isDropped(t)
}

func TestRemove(t *testing.T) {
	prepare(t)
	must(t, Remove(Options{Pods: options().Pods, Local: options().Local}))
	if addrs, err := netlink.AddrList(loopback(), netlink.FAMILY_V4); err != nil || len(addrs) != 1 || len(tables(t)) > 0 {
		t.Errorf("the addresses %v and tables %v are left: %v", addrs, tables(t), err)
	}
}

func TestPrepareRefuses(t *testing.T) {
	for want, change := range map[string]func(*Options){
		"not an IPv4 network":   func(o *Options) { o.Range = netip.Prefix{} },
		"must hold the node's":  func(o *Options) { o.Range = netip.MustParsePrefix("10.44.1.0/24") },
		"none of the Services'": func(o *Options) { o.Services = o.Range },
		"must be IPv4":          func(o *Options) { o.Local = []netip.Addr{netip.IPv6Loopback()} },
	} {
		o := options()
		change(&o)
		if _, err := Prepare(o); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	plug(t, "eth7", "10.42.0.5", "10.42.0.0/24", "10.42.0.1")
	if _, err := Prepare(options()); err == nil || !strings.Contains(err.Error(), "eth7 has the address 10.42.0.5") || len(tables(t)) > 0 {
		t.Errorf("on a LAN within the pods' range, got %v and the tables %v", err, tables(t))
	}
}

func TestCNIConfig(t *testing.T) {
	const want = `{"cniVersion":"1.0.0","name":"berth","plugins":[{"type":"berth-cni","mtu":1160,"agentDir":"/run/pods","ipam":{"type":"host-local","dataDir":"/run/pods",` +
		`"ranges":[[{"subnet":"10.42.1.0/24","gateway":"10.42.1.1"}]],"routes":[{"dst":"0.0.0.0/0"}]}},` +
		`{"type":"portmap","backend":"nftables","capabilities":{"portMappings":true}}]}`
	var got bytes.Buffer
	must(t, json.Compact(&got, CNIConfig(options(), "/run/pods")))
	if got.String() != want {
		t.Errorf("got  %s\nwant %s", &got, want)
	}
}

func TestPodsReachDNS(t *testing.T) {
	prepare(t)
	pod := plugPod(t, 2)
	o := DNSOptions{Upstreams: []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:1")}, Client: fake.NewSimpleClientset(&corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "kubernetes"}, Spec: corev1.ServiceSpec{ClusterIPs: []string{"10.43.0.1"}},
	})}
	t.Run("serving", func(t *testing.T) {
		must(t, StartDNS(t.Context(), o))
		for _, network := range []string{"udp", "tcp"} {
			var reply *dns.Msg
			must(t, pod(func() (err error) {
				client := dns.Client{Net: network, Timeout: patience}
				reply, _, err = client.Exchange(new(dns.Msg).SetQuestion("kubernetes.default.svc.cluster.local.", dns.TypeA), DNSAddress+":53")
				return err
			}))
			if len(reply.Answer) != 1 || !strings.HasSuffix(reply.Answer[0].String(), "10.43.0.1") {
				t.Errorf("by %s the reply is %v", network, reply)
			}
		}
		if err := StartDNS(t.Context(), o); err == nil || !strings.Contains(err.Error(), "in use") {
			t.Errorf("a second server gives %v", err)
		}
	})
	for deadline := time.Now().Add(patience); StartDNS(t.Context(), o) != nil; time.Sleep(moment) {
		if time.Now().After(deadline) {
			t.Fatal("the port is still taken after the context has ended")
		}
	}
}
