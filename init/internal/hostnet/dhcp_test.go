package hostnet

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config/configtest"
)

func TestDefaultIsDHCPAndAutoconfiguration(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	s := newSite(t)
	s.plug(1)
	// The daemon's link, and its forwarding, which makes the kernel ignore routers by default.
	s.sh("ip link add bt0 type veth peer name tenant netns lan; ip addr add 10.100.0.1/28 dev bt0; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding")
	s.dnsmasq("--dhcp-range=10.0.1.50,10.0.1.50", "--dhcp-option=option:dns-server,10.0.1.53", "--dhcp-option=option:domain-search,example.org",
		"--dhcp-option=option:mtu,1400", "--enable-ra", "--dhcp-range=fd00:1::,ra-only", "--dhcp-option=option6:dns-server,[fd00:1::53]", "--ra-param=*,4")
	s.configure("")
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	configtest.Must(t, s.WaitOnline(ctx))
	configtest.Must(t, s.WaitClock(ctx))
	s.await(s.status, "Addresses:[10.0.1.50 fd00:1::ff:fe00:1]", "Problems:[]")
	s.await(s.kernel, "inet 10.0.1.50/24", "mtu 1400", "default via 10.0.1.1 dev eth1", "default via fe80::", "<LOOPBACK,UP")
	s.await(s.file("resolv.conf"), "nameserver 10.0.1.53\nnameserver fd00:1::53\nsearch example.org\n")
	s.await(s.file("dnsmasq.log"), "10.0.1.50 02:00:00:00:00:01 pier")
	if got := s.sh("ip addr show bt0"); strings.Contains(got, ",UP") || !strings.Contains(got, "10.100.0.1/28") {
		t.Errorf("the daemon's link was changed: %s", got)
	}
}

func TestDHCPv6(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	s := newSite(t)
	s.plug(1)
	s.configure("{version: 2, ethernets: {eth1: {dhcp6: true}}}")
	s.await(s.status, "No DHCP server answers on eth1")
	settings := []string{"--enable-ra", "--ra-param=*,4", "--dhcp-option=option6:domain-search,example.org"}
	stop := s.dnsmasq(append(settings, "--dhcp-range=fd00:1::50,fd00:1::50,64,2m")...)
	s.await(s.status, "Addresses:[fd00:1::50]", "Problems:[]")
	s.await(s.kernel, "inet6 fd00:1::50/128", "default via fe80::")
	s.await(s.file("resolv.conf"), "search example.org")
	s.await(s.file("dnsmasq.log"), "DHCPREPLY(lan1) fd00:1::50 00:03:00:01:02:00:00:00:00:01 pier")
	s.sh("ip netns exec lan busybox ping -c 1 -W 60 fd00:1::50")
	stop()

	t.Log("by default, and from a server that has only settings")
	s.plug(2)
	s.dnsmasq("--enable-ra", "--ra-param=*,4", "--dhcp-range=fd00:2::,ra-stateless", "--dhcp-option=option6:domain-search,example.net")
	s.configure("")
	s.await(s.status, "fd00:1::50", "fd00:2::ff:fe00:2")
	s.await(s.file("resolv.conf"), "search example.org example.net")
}

func TestLeaseIsRenewedAndThenRefused(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	s := newSite(t)
	s.plug(1)
	stop := s.dnsmasq("--dhcp-range=10.0.1.50,10.0.1.50", "--dhcp-option=option:T1,3", "--dhcp-option=option:T2,6")
	s.configure("")
	s.await(func() string {
		log := s.file("dnsmasq.log")()
		_, since, _ := strings.Cut(log, "DHCPACK")
		return fmt.Sprintf("renewed twice: %t, from the start: %t", strings.Count(since, "DHCPACK") >= 2, strings.Contains(since, "DHCPDISCOVER"))
	}, "twice: true", "start: false")

	// The network is renumbered.
	stop()
	s.dnsmasq("--dhcp-range=10.0.1.60,10.0.1.60", "--dhcp-option=option:classless-static-route,192.0.2.0/24,10.0.1.2")
	s.await(s.kernel, "inet 10.0.1.60/24", "192.0.2.0/24 via 10.0.1.2", "!10.0.1.50", "!default via")
}

func TestLeaseEndsWithoutAServerAndReturnsWithOne(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	s := newSite(t)
	s.plug(1)
	s.configure("")
	s.await(s.status, "Problems:[No DHCP server answers on eth1. Berth keeps asking; a static address goes in network-config.]")
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	configtest.WantError(t, s.WaitOnline(ended), "No DHCP server answers on eth1")

	// dnsmasq has no lease this short.
	settings := configtest.Save(t, "udhcpd.conf", "interface lan1\nstart 10.0.1.70\nend 10.0.1.70\nmin_lease 10\nlease_file /run/leases\npidfile /run/udhcpd.pid\n"+
		"option lease 10\noption subnet 255.255.255.0\noption router 10.0.1.1\noption dns 10.0.1.53\n")
	stop := s.peer("busybox", "udhcpd", "-f", "-a", "1", settings)
	s.await(s.status, "[10.0.1.70]", "Problems:[]")
	stop()
	s.await(s.status, "Addresses:[]", "No DHCP server answers")
	s.await(s.kernel, "!10.0.1.70", "!default via")
	s.await(s.file("resolv.conf"), "!nameserver")
}

func TestCardsAndCablesComeAndGo(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	s := newSite(t)
	s.configure("")
	s.await(s.status, "No network card was found")
	s.plug(1)
	s.plug(2)
	s.dnsmasq("--dhcp-range=10.0.1.50,10.0.1.50", "--dhcp-range=10.0.2.50,10.0.2.50")
	s.await(s.status, "Addresses:[10.0.1.50 10.0.2.50]")
	s.sh("ip -n lan link set lan1 down")
	s.await(s.status, "Addresses:[10.0.2.50]", "Problems:[]")
	s.await(func() string { return s.sh("ip route get 192.0.2.1") }, "via 10.0.2.1 dev eth2")
	s.sh("ip link del eth2")
	s.await(s.status, "Addresses:[]", "Problems:[There is no link on eth1. Check the cable and the switch.]")
	s.sh("ip -n lan link set lan1 up")
	s.await(s.status, "Addresses:[10.0.1.50]", "Problems:[]")
}
