//go:build linux

package podnet

import (
	"encoding/json"
	"net/netip"
)

type cniList struct {
	// Version is the newest that containerd 1.7 speaks.
	Version string      `json:"cniVersion"`
	Name    string      `json:"name"`
	Plugins []cniPlugin `json:"plugins"`
}

type cniPlugin struct {
	Type         string          `json:"type"`
	MTU          int             `json:"mtu,omitempty"`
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

// CNIConfig returns the contents of the node's .conflist file. Pods' addresses are recorded under dataDir, which should
// not outlive a boot. The plugin for host ports runs nft.
func CNIConfig(o Options, dataDir string) []byte {
	addresses := &cniIPAM{
		Type: "host-local", DataDir: dataDir,
		Ranges: [][]cniRange{{{Subnet: o.Range, Gateway: o.Range.Addr().Next()}}},
		Routes: []cniRoute{{Destination: "0.0.0.0/0"}},
	}
	text, _ := json.MarshalIndent(cniList{Version: "1.0.0", Name: "berth", Plugins: []cniPlugin{ // these types always encode
		{Type: "ptp", MTU: o.MTU, IPAM: addresses},
		{Type: "portmap", Backend: "nftables", Capabilities: map[string]bool{"portMappings": true}},
	}}, "", "  ")
	return append(text, '\n')
}
