package netconfig_test

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/appliance/config/netconfig"
)

// One network in both versions: a VLAN on a bond of two cards, and a third card with DHCP.
const (
	version1 = `version: 1
config:
  - {type: physical, name: lan0, mac_address: "52:54:00:AA:00:01"}
  - {type: physical, name: eth1}
  - type: physical
    name: eth2
    accept-ra: false
    subnets: [{type: dhcp}]
  - type: vlan
    name: office
    vlan_link: bond0
    vlan_id: "40"
    subnets:
      - type: static
        address: 192.0.2.5
        netmask: 255.255.255.0
        gateway: 192.0.2.1
        dns_nameservers: 192.0.2.53
        dns_search: [example.org]
        routes: [{network: 10.0.0.0, netmask: 255.0.0.0, gateway: 192.0.2.2, metric: 7}]
      - {type: static6, address: "2001:db8::5/64"}
  - type: bond
    name: bond0
    mtu: 9000
    bond_interfaces: [lan0, eth1]
    params: {bond-mode: 802.3ad, bond-miimon: 100, bond_xmit_hash_policy: layer3+4}
`
	version2 = `version: 2
renderer: networkd
ethernets:
  lan0:
    match: {macaddress: 52:54:00:aa:00:01}
    set-name: lan0
  eth1: {}
  eth2: {dhcp4: yes, accept-ra: no}
vlans:
  office:
    id: 40
    link: bond0
    addresses: [192.0.2.5/24, "2001:db8::5/64"]
    nameservers: {addresses: [192.0.2.53], search: [example.org]}
    routes:
      - {to: Default, via: 192.0.2.1}
      - {to: 10.0.0.0/8, via: 192.0.2.2, metric: 7}
bonds:
  bond0:
    mtu: 9000
    interfaces: [lan0, eth1]
    parameters: {mode: 802.3ad, mii-monitor-interval: 100ms, transmit-hash-policy: layer3+4}
`
	stored = `{"links":[{"id":"lan0","match":{"mac":"52:54:00:aa:00:01"},"rename":"lan0"},{"id":"eth1","match":{"name":"eth1"}},` +
		`{"id":"eth2","match":{"name":"eth2"},"dhcp":{},"ignoreRA":true},` +
		`{"id":"bond0","bond":{"members":["lan0","eth1"],"options":{"miimon":100,"mode":4,"xmit_hash_policy":1}},"mtu":9000},` +
		`{"id":"office","vlan":{"parent":"bond0","tag":40},"addresses":["192.0.2.5/24","2001:db8::5/64"],` +
		`"routes":[{"to":"0.0.0.0/0","via":"192.0.2.1"},{"to":"10.0.0.0/8","via":"192.0.2.2","metric":7}],` +
		`"dns":{"servers":["192.0.2.53"],"search":["example.org"]}}]}`

	openStack = `{"links": [
  {"id": "tap1", "type": "ovs", "ethernet_mac_address": "FA:16:3E:00:00:01", "mtu": 1450, "vif_id": "x"},
  {"id": "a-long-name-for-a-bond", "type": "bond", "bond_links": ["tap1"], "bond_mode": "active-backup", "mtu": null},
  {"id": "v", "type": "vlan", "vlan_link": "a-long-name-for-a-bond", "vlan_id": 7}],
 "networks": [
  {"id": "n0", "type": "ipv4", "link": "v", "ip_address": "192.0.2.5", "netmask": "255.255.255.0",
   "routes": [{"network": "0.0.0.0", "netmask": "0.0.0.0", "gateway": "192.0.2.1"}]},
  {"id": "n1", "type": "ipv6", "link": "v", "ip_address": "2001:db8::5", "netmask": "ffff:ffff:ffff:ffff::",
   "routes": [{"network": "::", "netmask": "::", "gateway": "2001:db8::1"}]},
  {"id": "n2", "type": "ipv4_dhcp", "link": "a-long-name-for-a-bond"}],
 "services": [{"type": "dns", "address": "192.0.2.53"}]}`
)

func check(t *testing.T, parse func([]byte) (*netconfig.Config, []string, error), text, want string, wantWarnings ...string) {
	t.Helper()
	cfg, warnings, err := parse([]byte(text))
	configtest.Must(t, err)
	configtest.WantMessages(t, warnings, wantWarnings...)
	if got, err := json.Marshal(cfg); err != nil || string(got) != want {
		t.Errorf("got  %s, %v\nwant %s\nfor %s", got, err, want, text)
	}
}

func TestBothVersionsMeanTheSame(t *testing.T) {
	for _, text := range []string{version1, version2} {
		check(t, netconfig.Parse, text, stored)
		check(t, netconfig.Parse, "\ufeff"+strings.ReplaceAll(text, "\n", "\r\n"), stored)
		check(t, netconfig.Parse, "network:\n  "+strings.ReplaceAll(text, "\n", "\n  "), stored)
	}
}

func TestOpenStack(t *testing.T) {
	check(t, netconfig.ParseOpenStack, openStack, `{"links":[{"id":"tap1","match":{"mac":"fa:16:3e:00:00:01"},"mtu":1450},`+
		`{"id":"bond1","bond":{"members":["tap1"],"options":{"mode":1}},"dhcp":{}},`+
		`{"id":"vlan2","vlan":{"parent":"bond1","tag":7},"addresses":["192.0.2.5/24","2001:db8::5/64"],`+
		`"routes":[{"to":"0.0.0.0/0","via":"192.0.2.1"},{"to":"::/0","via":"2001:db8::1"}]}],"dns":{"servers":["192.0.2.53"]}}`)
}

func TestSmallFiles(t *testing.T) {
	check(t, netconfig.Parse, "# nothing\n", "null")
	check(t, netconfig.Parse, "network: {config: disabled}", "null", "leaves the default")
	check(t, netconfig.Parse, "version: 1\nconfig:\n- {type: nameserver, address: [192.0.2.53], search: lan}\n- {type: route, destination: 10.0.0.0/8, gateway: 192.0.2.1}",
		`{"dns":{"servers":["192.0.2.53"],"search":["lan"]},"routes":[{"to":"10.0.0.0/8","via":"192.0.2.1"}]}`)
	check(t, netconfig.Parse, "version: 2\nethernets:\n  all:\n    match: {name: 'en*', driver: igb}\n    dhcp4: true\n    dhcp6: true\n    wakeonlan: true\n"+
		"    gateway6: 'fe80::1'\n    dhcp4-overrides: {use-dns: false, route-metric: 50}",
		`{"links":[{"id":"all","match":{"name":"en*","driver":"igb"},"dhcp":{"ignoreDNS":true,"metric":50},"dhcp6":{},"routes":[{"to":"::/0","via":"fe80::1"}]}]}`,
		"line 7: ethernets.all.wakeonlan is ignored")
}

func TestBridges(t *testing.T) {
	const want = `{"links":[{"id":"eth0","match":{"name":"eth0"}},` +
		`{"id":"br0","bridge":{"members":["eth0"],"stp":true,"options":{"forward_delay":4,"priority":7}},"dhcp":{},"dhcp6":{}}]}`
	check(t, netconfig.Parse, `{version: 2, ethernets: {eth0: {}}, bridges: {br0: {interfaces: [eth0], dhcp4: true, dhcp6: true,
  parameters: {forward-delay: 4s, priority: 7, path-cost: {eth0: 50}}}}}`, want, "path-cost is ignored")
	check(t, netconfig.Parse, `{version: 1, config: [{type: bridge, name: br0, bridge_interfaces: [eth0], subnets: [{type: dhcp4}, {type: dhcp6}],
  params: {bridge_stp: "on", bridge_fd: 4, bridge_bridgeprio: 7}}]}`, want, `"eth0" is not defined, and is taken for the name of a card`)
	check(t, netconfig.Parse, "{version: 2, bridges: {br0: {}}}", `{"links":[{"id":"br0","bridge":{}}]}`, "no link has an address")
}

func TestWhatCloudInitOrNetplanTakes(t *testing.T) {
	const card, dhcp = `{"links":[{"id":"eth0","match":{"name":"eth0"},`, `"dhcp":{}}]}`
	one := func(subnet string) string {
		return "{version: 1, config: [{type: physical, name: eth0, subnets: [" + subnet + "]}]}"
	}
	for _, c := range [][]string{
		{one(`{type: static6, address: "2001:db8::7"}`), card + `"addresses":["2001:db8::7/64"]}]}`, "is taken as a /64"},
		{one(`{type: static, ip_address: 192.0.2.7, netmask: "", gateway: ""}`), card + `"addresses":["192.0.2.7/24"]}]}`, "is taken as a /24"},
		{one(`{type: static, address: 192.0.2.7, prefix: 25, netmask: 255.0.0.0}`), card + `"addresses":["192.0.2.7/25"]}]}`},
		{one(`{type: dhcp, routes: [{network: 10.1.2.0, gateway: 192.0.2.1}]}`), card + `"dhcp":{},"routes":[{"to":"10.1.2.0/24","via":"192.0.2.1"}]}]}`},
		{one(`{type: dhcp, dns_nameservers: 192.0.2.1 192.0.2.2, dns_search: a b}`), card + `"dhcp":{},"dns":{"servers":["192.0.2.1","192.0.2.2"],"search":["a","b"]}}]}`},
		{`{version: 1, config: [{type: physical, name: eth0, mtu: 1400}, {type: physical, name: eth0, mac_address: "", mtu: "", subnets: [{type: dhcp}]}]}`, card + dhcp, "defined again"},
		{`{version: 1, config: [{type: infiniband, name: ib0}, {type: physical, name: eth0, subnets: [{type: dhcp}]}]}`, card + dhcp, "InfiniBand"},
		{`{version: 2, ethernets: {eth0: {dhcp4: true}}, wifis: {wlan0: {optional: true, dhcp4: true}}}`, card + dhcp, "Berth does not set up Wi-Fi"},
		{`network: {ethernets: {eth0: {dhcp4: "ON", macaddress: permanent}}}`, card + dhcp},
		{`{version: 2, ethernets: {all: {match: {driver: [igb, "e1000*"]}}}}`, `{"links":[{"id":"all","match":{"driver":"igb e1000*"}}]}`, "could let anybody manage the machine"},
	} {
		check(t, netconfig.Parse, c[0], c[1], c[2:]...)
	}
	check(t, netconfig.ParseOpenStack, `{"links": [{"id": "eth0"}], "networks": [{"type": "ipv4", "link": "eth0", "ip_address": "192.0.2.7", "netmask": ""}]}`,
		card+`"addresses":["192.0.2.7/24"]}]}`, "is taken as a /24")
}

func TestNetworkFilesAreToldFromUserData(t *testing.T) {
	for text, want := range map[string]bool{
		version1: true, version2: true, "network: {config: disabled}": true, "ethernets: {}": true,
		"network: {bind: 192.0.2.1}": false, "#cloud-config\nnetwork: {version: 2}": false, "kubernetes: {version: 1.37}": false, openStack: false,
	} {
		if netconfig.Is([]byte(text)) != want || netconfig.IsOpenStack([]byte(text)) != (text == openStack) {
			t.Errorf("%q is taken for another kind of file", text)
		}
	}
}

func badInputs() map[string]string {
	const card = "version: 2\nethernets:\n  eth0:\n    "
	return map[string]string{
		"addresses: []":                                                            `expected "version: 1" or "version: 2"`,
		card + "adresses: [192.0.2.5/24]":                                          `line 4: ethernets.eth0.adresses: unknown key; the nearest known key is "addresses"`,
		card + "addresses: [192.0.2.5/33]":                                         "not a mask",
		card + "addresses: [192.0.2.5/255.0.255.0]":                                "not a mask",
		card + "gateway4: 192.0.2":                                                 "not an IP address",
		card + "routes: [{to: '::/0', via: 192.0.2.1}]":                            "both be IPv4 or both IPv6",
		card + "routes: [{via: 192.0.2.1}]":                                        "needs a destination",
		card + "match: {macaddress: 52:54:00}":                                     "not a MAC address",
		card + "match: {name: 'e['}":                                               "malformed",
		card + "mtu: 9":                                                            "68 to 65535",
		card + "set-name: bt0":                                                     "Berth's own",
		card + "set-name: a-name-that-is-too-long":                                 "cannot name a link",
		card + "set-name: a\n  eth1: {set-name: a}":                                "two links are given the name",
		card + "nameservers: {search: ['a b']}":                                    "not a domain",
		"version: 2\nethernet:\n  eth0: {}":                                        `the nearest known key is "ethernets"`,
		"version: 2\nwifis:\n  wlan0: {dhcp4: true}":                               "line 3: Berth does not set up Wi-Fi, and no other link gets an address",
		card + "dhcp4: true\nwifis: {w: {}}\nbridges: {b: {interfaces: [w]}}":      "does not set up Wi-Fi: build it on a card",
		card + "dhcp4: true\nvrfs: {red: {table: 1}}":                              "would not be kept apart",
		card + "dhcp4: maybe":                                                      "not true or false",
		"version: 2\nethernets:\neth0: {dhcp4: true}":                              "links go under ethernets",
		"version: 2\nbridges:\n  b: {parameters: {forward-delay: soon}}":           "not a whole number",
		"version: 2\nvlans:\n  v: {id: 5000, link: v}":                             "0 to 4094",
		"version: 2\nvlans:\n  v: {id: 1, link: v}":                                "built on each other",
		"version: 2\nbonds:\n  b: {parameters: {mode: fast}}":                      "balance-rr or active-backup",
		card + "\nbonds:\n  a: {interfaces: [eth0]}\n  b: {interfaces: [eth0]}":    "already in",
		"version: 1\nconfig: [{name: eth0}]":                                       "needs a type",
		"version: 1\nconfig: [{type: physical, name: a, subnets: [{type: stat}]}]": "not a type of subnet",
	}
}

func TestBadInputNamesItsCause(t *testing.T) {
	inputs, many := badInputs(), "version: 2\nethernets:\n"
	for i := range 257 {
		many += fmt.Sprintf("  eth%d: {}\n", i)
	}
	inputs[many], inputs[strings.Repeat("#", 1<<20+1)] = "more than 256 links", "larger than 1 MiB"
	for text, want := range inputs {
		_, _, err := netconfig.Parse([]byte(text))
		configtest.WantError(t, err, want)
	}
}

// FuzzParse checks that what is accepted survives being stored, and can be built in the order given.
func FuzzParse(f *testing.F) {
	for _, text := range []string{version1, version2, openStack} {
		f.Add([]byte(text))
	}
	for text := range badInputs() {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, parse := range []func([]byte) (*netconfig.Config, []string, error){netconfig.Parse, netconfig.ParseOpenStack} {
			cfg, _, err := parse(data)
			if err != nil || cfg == nil {
				continue
			}
			text, err := json.Marshal(cfg)
			configtest.Must(t, err)
			var again netconfig.Config
			if err := json.Unmarshal(text, &again); err != nil || !reflect.DeepEqual(&again, cfg) {
				t.Errorf("%s came back as %+v, %v", text, again, err)
			}
			made := map[string]bool{}
			for _, link := range cfg.Links {
				if link.VLAN != nil && !made[link.VLAN.Parent] {
					t.Errorf("%s comes before its parent in %s", link.ID, text)
				}
				made[link.ID] = true
			}
		}
	})
}
