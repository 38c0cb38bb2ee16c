//go:build linux

package podnet

import (
	"encoding/json"
	"net/netip"
)

// cniVersion is the newest that containerd 1.7 speaks.
const cniVersion = "1.0.0"

type cniList struct {
	Version string      `json:"cniVersion"`
	Name    string      `json:"name"`
	Plugins []cniPlugin `json:"plugins"`
}

type cniPlugin struct {
	Type         string          `json:"type"`
	MTU          int             `json:"mtu,omitempty"`
	AgentDir     string          `json:"agentDir,omitempty"`
	IPAM         *cniIPAM        `json:"ipam,omitempty"`
	Backend      string          `json:"backend,omitempty"`
	Capabilities map[string]bool `json:"capabilities,omitempty"`
}

type cniIPAM struct {
	Type    string       `json:"type"`
	DataDir string       `json:"dataDir"`
	Ranges  [][]cniRange `json:"ranges"`
	Routes  []cniRoute   `json:"routes"`
}

type cniRange struct {
	Subnet  netip.Prefix `json:"subnet"`
	Gateway netip.Addr   `json:"gateway"`
}

type cniRoute struct {
	Destination string `json:"dst"`
}

// CNIConfig returns the contents of the node's .conflist file. Pods' addresses are recorded in dir, which should
// not outlive a boot. The plugin for host ports runs nft.
func CNIConfig(o Options, dir string) []byte {
	addresses := &cniIPAM{
		Type: "host-local", DataDir: dir,
		Ranges: [][]cniRange{{{Subnet: o.Range, Gateway: o.gateway()}}},
		Routes: []cniRoute{{Destination: "0.0.0.0/0"}},
	}
	text, _ := json.MarshalIndent(cniList{Version: cniVersion, Name: "berth", Plugins: []cniPlugin{ // these types always encode
		{Type: pluginName, AgentDir: dir, MTU: o.MTU, IPAM: addresses},
		{Type: "portmap", Backend: "nftables", Capabilities: map[string]bool{"portMappings": true}},
	}}, "", "  ")
	return append(text, '\n')
}
