//go:build linux

package podnet

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/berth/berth/internal/nft"
)

func sh(t *testing.T, script string) {
	t.Helper()
	if output, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
}

func TestProbeNamesTheFirewall(t *testing.T) {
	network := prepare(t)
	enforce(t, fake.NewSimpleClientset(), t.TempDir())
	must(t, StartDNS(t.Context(), DNSOptions{Client: fake.NewSimpleClientset()}))
	apiServer, err := net.Listen("tcp4", "198.18.255.254:6443")
	must(t, err)
	defer apiServer.Close()
	p, err := OpenProbe(options(), netip.MustParseAddrPort(apiServer.Addr().String()))
	must(t, err)
	defer func() { must(t, p.Close()) }()
	says := func(t *testing.T, words string) {
		t.Helper()
		if err := p.Check(); !strings.Contains(fmt.Sprint(err), words) {
			t.Errorf("the probe says %v, want %q", err, words)
		}
	}
	must(t, p.Check())

	for _, program := range []string{"iptables-nft", "iptables-legacy"} {
		t.Run(program, func(t *testing.T) {
			path, err := exec.LookPath(program)
			must(t, err)
			dir := t.TempDir()
			must(t, os.Symlink(path, filepath.Join(dir, "iptables")))
			t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
			const reset = "iptables -P INPUT ACCEPT; iptables -P FORWARD ACCEPT; iptables -F; iptables -X; echo 0 >/proc/sys/net/ipv4/ip_forward"
			defer sh(t, reset)

			sh(t, "echo 1 >/proc/sys/net/ipv4/ip_forward; iptables -P FORWARD DROP; iptables -N DOCKER-USER; iptables -A FORWARD -j DOCKER-USER")
			must(t, network.Refresh())
			must(t, p.Check())

			sh(t, reset+`; iptables -P INPUT DROP; iptables -P FORWARD DROP; iptables -N ufw-before-forward
				iptables -A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT`)
			must(t, network.Refresh())
			says(t, "pods cannot reach each other: ufw drops")
			sh(t, "iptables -A FORWARD -s 10.42.0.0/16 -j ACCEPT")
			says(t, "pods cannot reach DNS on their node: ufw drops")
			sh(t, "iptables -A INPUT -s 10.42.0.0/16 -j ACCEPT")
			must(t, p.Check())
		})
	}

	reject := nft.Rule{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_ADMIN_PROHIBITED}}
	forward := func(rules ...nft.Rule) nft.Chain {
		return nft.Chain{Name: "filter_FORWARD", Hook: nftables.ChainHookForward, Priority: nftables.ChainPriorityRef(10), Rules: rules}
	}
	defer func() { must(t, nft.Replace(nft.Table{Name: "firewalld"}, nft.Table{Name: "firewall"})) }()
	must(t, nft.Replace(nft.Table{Name: "firewalld", Chains: []nft.Chain{forward(reject)}}))
	says(t, "firewall-cmd --permanent --zone=trusted --add-source=10.42.0.0/16")
	must(t, nft.Replace(nft.Table{Name: "firewalld"}, nft.Table{Name: "firewall", Chains: []nft.Chain{forward(nft.Accept(nft.Address(nft.Source, options().Pods)), nft.Drop())}}))
	says(t, ErrNoWayOut.Error()+": a rule of the machine's firewall")
}

func TestNodeForwardsOnlyForPods(t *testing.T) {
	office, lab := plug(t, "office", "192.168.7.1", "192.168.7.0/24", "192.168.7.2"), plug(t, "lab", "192.168.8.1", "192.168.8.0/24", "192.168.8.2")
	h := hosts{"pod": {plugPod(t, 2), "10.42.1.2"}, "office": {office, "192.168.7.2"}, "lab": {lab, "192.168.8.2"}}
	across := probe{office, "192.168.7.2", lab, "192.168.8.2"}
	prepare(t)
	h.expect(t, "pod office tcp 80, pod lab udp 53")
	across.isDropped(t)
	must(t, Remove(options()))
	across.isDropped(t)
	sh(t, "test $(cat /proc/sys/net/ipv4/conf/office/forwarding) = 0; echo 1 >/proc/sys/net/ipv4/ip_forward")
	defer sh(t, "echo 0 >/proc/sys/net/ipv4/ip_forward")
	across.passes(t, across.source)
}
