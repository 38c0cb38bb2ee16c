package hostnet

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config/configtest"
)

func TestStaticSettingsAreAppliedAndReplaced(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	s := newSite(t)
	s.plug(1)
	s.plug(2)
	// The second card takes the first one's name.
	s.configure(`version: 1
config:
- type: physical
  name: eth1
  mac_address: "02:00:00:00:00:02"
  mtu: 1300
  subnets:
  - {type: static, address: 10.0.2.5/24, gateway: 10.0.2.1, dns_nameservers: [10.0.2.53]}
  - {type: static6, address: "fd00:2::5/64", gateway: "fd00:2::1"}
- {type: nameserver, address: 192.0.2.53, search: [example.org]}
- {type: route, destination: 198.51.100.0/24, gateway: 10.0.2.2, metric: 9}`)
	s.await(s.status, "Addresses:[10.0.2.5 fd00:2::5]", "Problems:[]")
	s.await(s.kernel, "mtu 1300", "default via 10.0.2.1 dev eth1", "default via fd00:2::1 dev eth1", "198.51.100.0/24 via 10.0.2.2 dev eth1 metric 9")
	s.await(s.file("resolv.conf"), "nameserver 192.0.2.53\nnameserver 10.0.2.53\nsearch example.org\n")
	s.sh("ip netns exec lan busybox ping -c 1 -W 60 10.0.2.5")

	s.sh("ip addr del 10.0.2.5/24 dev eth1")
	s.await(s.kernel, "inet 10.0.2.5/24", "default via 10.0.2.1")

	// A hosting company's /32, whose gateway is in no network of the machine's.
	s.configure(`version: 2
ethernets:
  uplink:
    match: {macaddress: "02:00:00:00:00:01"}
    set-name: uplink
    macaddress: "02:00:00:00:00:aa"
    addresses: [203.0.113.9/32]
    routes: [{to: default, via: 10.0.1.1, on-link: true}]`)
	s.await(s.status, "Addresses:[203.0.113.9]", "Problems:[]")
	s.await(s.kernel, "02:00:00:00:00:aa", "default via 10.0.1.1 dev uplink onlink", "!10.0.2.", "!fd00:2:")
	s.await(s.file("resolv.conf"), "!nameserver")
}

func TestFaultsOfStaticSettingsAreNamed(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	s := newSite(t)
	s.plug(1)
	stop := s.dnsmasq("--dhcp-range=10.0.1.50,10.0.1.50")
	s.configure("version: 2\nethernets:\n  enp9s0: {addresses: [192.0.2.5/24]}")
	s.await(s.status, "Addresses:[10.0.1.50]",
		`Problems:[No card matches "enp9s0" in network-config, so DHCP is used on every card. This machine has eth1 (02:00:00:00:00:01).]`)
	stop()
	s.configure("version: 2\nethernets:\n  enp9s0: {dhcp4: true}\n  eth1: {addresses: [10.0.1.5/24]}")
	s.await(s.status, "Addresses:[10.0.1.5]", `Problems:[No card matches "enp9s0" in network-config. This machine has eth1 (02:00:00:00:00:01).]`)
	s.configure("version: 2\nethernets:\n  eth1: {addresses: ['fd00:1::1/64']}")
	s.await(s.status, "Could not give eth1 the address fd00:1::1/64: another machine has it")
	s.configure("version: 1\nconfig:\n- {type: physical, name: eth1, subnets: [{type: static, address: 10.0.1.5/24}]}\n" +
		"- {type: route, destination: 192.0.2.0/24, gateway: 10.9.9.9}")
	s.await(s.status, "Addresses:[10.0.1.5]", "its gateway 10.9.9.9 is not in any of")
}

func TestBridgeJoinsTwoCards(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	s := newSite(t)
	s.plug(1)
	s.plug(2)
	s.sh("ip netns add beyond; ip -n lan link set lan2 netns beyond; ip -n beyond addr add 10.0.1.9/24 dev lan2; ip -n beyond link set lan2 up")
	s.dnsmasq("--dhcp-range=10.0.1.50,10.0.1.60", "--dhcp-host=02:00:00:00:00:01,10.0.1.55")
	s.configure("{version: 2, ethernets: {eth1: {mtu: 1400}, eth2: {}}, bridges: {br0: {interfaces: [eth1, eth2], dhcp4: true}}}")
	s.await(s.status, "Addresses:[10.0.1.55]", "Problems:[]")
	s.await(s.kernel, "mtu 1400 qdisc noqueue master br0", "default via 10.0.1.1 dev br0", "stp_state 0")
	s.sh("ip netns exec beyond busybox ping -c 1 -W 60 10.0.1.1")

	s.configure("{version: 2, ethernets: {eth1: {}}, bridges: {br0: {interfaces: [eth1], dhcp4: true, parameters: {forward-delay: 2, priority: 4096}}}}")
	s.await(s.kernel, "forward_delay 200 ", "stp_state 1 priority 4096", "inet 10.0.1.55/24")
	if got := s.sh("ip link show eth2"); strings.Contains(got, "master") {
		t.Errorf("the card that was left out is %s", got)
	}
	s.configure("{version: 2, ethernets: {eth1: {dhcp4: true}}}")
	s.await(s.kernel, "!br0", "default via 10.0.1.1 dev eth1")
}

// On a kernel that cannot make these links, this checks that the machine says so and keeps its other cards.
func TestVLANOnABond(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	s := newSite(t)
	for n := 1; n <= 3; n++ {
		s.plug(n)
	}
	const plain = "version: 2\nethernets:\n  eth3: {addresses: [10.0.3.5/24]}\n"
	s.configure(plain + `  eth1: {}
  eth2: {}
bonds:
  bond0: {interfaces: [eth1, eth2], mtu: 1400, parameters: {mode: active-backup, primary: eth1, mii-monitor-interval: 100, lacp-rate: fast}}
vlans:
  office: {id: 40, link: bond0, dhcp4: true}`)
	capable := exec.Command("sh", "-ec", `ip -n lan link add probe type bond; ip -n lan link add switch type bridge
		ip -n lan link add tagged link switch type vlan id 40`).Run() == nil
	if !capable {
		t.Log("this kernel has no bonds or no VLANs")
		s.await(s.status, "Addresses:[10.0.3.5]", "Could not make the ", ": the kernel has no ")
		return
	}
	s.sh(`for link in lan1 lan2; do ip -n lan link set $link master switch; done
		ip -n lan addr add 10.0.40.1/24 dev tagged; ip -n lan link set switch up; ip -n lan link set tagged up`)
	s.dnsmasq("--dhcp-range=10.0.40.50,10.0.40.50")
	s.await(s.status, "Addresses:[10.0.3.5 10.0.40.50]", "Problems:[]")
	s.await(s.kernel, "bond mode active-backup active_slave eth1 miimon 100", "office@bond0", "802.1Q id 40", "mtu 1400 qdisc noqueue master bond0")
	s.sh("ip -n lan link set lan1 down")
	s.await(s.kernel, "active_slave eth2")
	s.sh("ip netns exec lan busybox ping -c 1 -W 60 10.0.40.50")
	s.configure(plain + `  eth1: {}
bonds:
  bond0: {interfaces: [eth1], parameters: {mode: 802.3ad, lacp-rate: fast, mii-monitor-interval: 100, transmit-hash-policy: layer3+4}}`)
	s.await(s.kernel, "bond mode 802.3ad", "lacp_rate fast", "xmit_hash_policy layer3+4", "master bond0", "!office")
	s.configure(plain)
	s.await(s.kernel, "!office", "!master bond0")
}
