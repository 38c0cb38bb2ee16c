package hostnet

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/appliance/config/netconfig"
	"github.com/berth/berth/init/internal/hostnet/internal/dhcp"
)

func links(t *testing.T, text string) []netconfig.Link {
	cfg, _, err := netconfig.Parse([]byte("version: 2\n" + text))
	configtest.Must(t, err)
	return cfg.Links
}

func TestPlanOfBondsAndVLANs(t *testing.T) {
	indexes := map[string][]int{"a": {3}, "b": {4}}
	for parameters, want := range map[string]string{
		"{}": "mode -1, miimon -1, lacp -1, hash -1, primary -1, targets []",
		"{mode: 802.3ad, mii-monitor-interval: 1s, lacp-rate: fast, transmit-hash-policy: layer2+3, primary: b}": "mode 4, miimon 1000, lacp 1, hash 2, primary -1, targets []",
		"{mode: active-backup, lacp-rate: fast, primary: b, arp-ip-targets: [10.0.0.1]}":                         "mode 1, miimon -1, lacp -1, hash -1, primary 4, targets [10.0.0.1]",
	} {
		link, module := virtualLink(links(t, "ethernets: {a: {}, b: {}}\nbonds: {bond0: {interfaces: [a, b], parameters: "+parameters+"}}")[2], indexes)
		bond := link.(*netlink.Bond)
		got := fmt.Sprintf("mode %d, miimon %d, lacp %d, hash %d, primary %d, targets %v", bond.Mode, bond.Miimon, bond.LacpRate, bond.XmitHashPolicy, bond.Primary, bond.ArpIpTargets)
		if got != want || bond.Name != "bond0" || module != "bonding" {
			t.Errorf("%s: got %s for %s of %s, want %s", parameters, got, bond.Name, module, want)
		}
	}
	office := links(t, "ethernets: {b: {}}\nvlans: {office: {id: 40, link: b}}")[1]
	if link, module := virtualLink(office, indexes); link.(*netlink.Vlan).VlanId != 40 || link.Attrs().ParentIndex != 4 || module != "8021q" {
		t.Errorf("got %+v of %s, want VLAN 40 on link 4", link, module)
	}
	if link, _ := virtualLink(office, nil); link != nil {
		t.Errorf("got %+v without a parent", link)
	}
}

func TestCardsHaveUdevsNames(t *testing.T) {
	sys := t.TempDir()
	device := filepath.Dir(configtest.SaveIn(t, sys, "devices/0000:1a:03.0/virtio2/modalias", ""))
	configtest.SaveIn(t, sys, "devices/0000:1a:03.0/acpi_index", "1\n")
	configtest.SaveIn(t, sys, "bus/pci/slots/7/address", "0000:1a:03\n")
	link := filepath.Dir(configtest.SaveIn(t, sys, "class/net/eth0/mtu", ""))
	configtest.Must(t, os.Symlink(device, link+"/device"))
	configtest.Must(t, os.Symlink("../../drivers/virtio_net", device+"/driver"))
	got := newCard(sys, &netlink.LinkAttrs{Name: "eth0", HardwareAddr: net.HardwareAddr{2, 0, 0, 0, 0, 9}, PermHWAddr: net.HardwareAddr{2, 0, 0, 0, 0, 1}})
	if want := []string{"eth0", "enx020000000001", "enp26s3f0", "enp26s3", "ens7f0", "ens7", "eno1"}; !slices.Equal(got.names, want) || got.driver != "virtio_net" {
		t.Errorf("got %+v, want %q of virtio_net", got, want)
	}
}

func TestServerCardsHaveUdevsNames(t *testing.T) {
	const bridge = "devices/0000:3a:00.0/"
	for want, c := range map[string]struct {
		device string
		files  map[string]string
	}{
		"enp59s0f1np1 ens1f1np1 enp59s0f1 ens1f1": {"0000:3b:00.1", map[string]string{"link/phys_port_name": "p1", "bus/pci/slots/1/address": "0000:3b:00"}},
		"enp59s0f1d1 ens4f1d1":                    {"0000:3b:00.1", map[string]string{"link/dev_port": "1", bridge + "firmware_node/sun": "4"}},
		"enP2p1s1f10":                             {"0002:01:01.2", map[string]string{bridge + "0002:01:01.2/ari_enabled": "1"}},
		"enp1s0f1np1 eno2np1 enp1s0f1 eno2":       {"0000:01:00.1", map[string]string{"link/phys_port_name": "p1", bridge + "0000:01:00.1/index": "2"}},
		"enX1":                                    {"vif-1", nil},
	} {
		sys := t.TempDir()
		for name, content := range c.files {
			configtest.SaveIn(t, sys, name, content+"\n")
		}
		if got := udevNames(sys, filepath.Join(sys, "link"), filepath.Join(sys, bridge, c.device)); strings.Join(got, " ") != want {
			t.Errorf("got %q, want %s", got, want)
		}
	}
}

func TestCardGoesToTheMostExactMatch(t *testing.T) {
	assigned := assign(links(t, "ethernets:\n  rest: {match: {name: 'e*', driver: [ixgbe, igb]}}\n  eth1: {}\n  mine: {match: {macaddress: '02:00:00:00:00:01'}}"), []card{
		{index: 1, names: []string{"eth0"}, mac: "02:00:00:00:00:01", driver: "igb"},
		{index: 2, names: []string{"eth1"}, driver: "igb"},
		{index: 3, names: []string{"eth2"}, driver: "igb"},
		{index: 4, names: []string{"eth3"}, driver: "e1000e"},
	})
	for id, want := range map[string]int{"mine": 1, "eth1": 2, "rest": 3} {
		if got := assigned[id]; len(got) != 1 || got[0].index != want {
			t.Errorf("%s: got %+v, want card %d", id, got, want)
		}
	}
}

func TestOverridesLeaveOutPartsOfALease(t *testing.T) {
	server := netip.MustParseAddr("10.0.0.1")
	lease := &dhcp.Lease{
		Address: netip.MustParsePrefix("10.0.0.5/24"), Routes: []netconfig.Route{{Via: server}},
		DNS: netconfig.DNS{Servers: []netip.Addr{server}}, TimeServers: []netip.Addr{server}, MTU: 1400,
	}
	got := address(links(t, "ethernets: {a: {dhcp4: true, dhcp4-overrides: {use-dns: no, use-routes: no, use-mtu: no, use-ntp: no}}}")[0], 2, lease, nil)
	if len(got.addresses) != 1 || len(got.routes)+len(got.dns.Servers)+len(got.timeServers)+got.mtu != 0 {
		t.Errorf("got %+v, want only the address", got)
	}
	got = address(links(t, "ethernets: {a: {dhcp4: true, mtu: 9000, dhcp4-overrides: {route-metric: 5}}}")[0], 2, lease, nil)
	if len(got.routes) != 1 || got.routes[0].Metric != 5 || got.mtu != 9000 {
		t.Errorf("got %+v, want the metric 5 and the MTU 9000", got)
	}
}

func TestChoiceOfTimeServers(t *testing.T) {
	announced := []netip.Addr{netip.MustParseAddr("10.0.0.1")}
	for want, got := range map[string][]string{
		"[]":         timeServers(config.NTP{Enabled: new(false), Servers: []string{"a"}}, announced),
		"[a b]":      timeServers(config.NTP{Servers: []string{"a"}, Pools: []string{"b", "a"}}, announced),
		"[10.0.0.1]": timeServers(config.NTP{}, announced),
		"[0.pool.ntp.org 1.pool.ntp.org 2.pool.ntp.org]": timeServers(config.NTP{}, nil),
	} {
		if fmt.Sprint(got) != want {
			t.Errorf("got %v, want %s", got, want)
		}
	}
}
