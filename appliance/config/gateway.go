package config

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/berth/berth/appliance/api"
)

// Gateway lets accounts serve themselves. api.GatewaySpec explains the settings.
type Gateway struct {
	Operator string   `json:"operator"`
	Policy   string   `json:"policy,omitempty"`
	Admit    []string `json:"admit,omitempty"`
	// Endpoint is the shared port's own origin if it is left out.
	Endpoint   api.MarketEndpoint `json:"endpoint,omitzero"`
	Bidders    []string           `json:"bidders,omitempty"`
	SleepAfter Duration           `json:"sleepAfter,omitzero"`
	Quota      GatewayQuota       `json:"quota,omitzero"`
	Suspend    bool               `json:"suspend,omitempty"`
	SSH        *SSHGateway        `json:"ssh,omitempty"`
}

// GatewayQuota is the part of api.GatewayQuota that admission goes by, as people write it.
type GatewayQuota struct {
	Accounts           int   `json:"accounts,omitempty"`
	ClustersPerAccount int   `json:"clustersPerAccount,omitempty"`
	StoredPerAccount   Bytes `json:"storedPerAccount,omitempty"`
}

// SSHGateway is api.SSHGatewaySpec as people write it.
type SSHGateway struct {
	Listen string `json:"listen"`
	Share
}

// Spec returns the gateway as its object has it.
func (g Gateway) Spec(network api.MarketAccess) api.GatewaySpec {
	spec := api.GatewaySpec{
		Profile: api.ProfileProd, Suspend: g.Suspend, Network: network, Ingress: g.Endpoint, BidderDIDs: g.Bidders,
		Admission: api.Admission{Operator: g.Operator, Policy: g.Policy, Accounts: g.Admit},
		Quota: api.GatewayQuota{
			Accounts: api.Cap(g.Quota.Accounts), ClustersPerAccount: api.Cap(g.Quota.ClustersPerAccount), StoredBytesPerAccount: api.Cap(g.Quota.StoredPerAccount),
		},
	}
	if g.Endpoint == (api.MarketEndpoint{}) {
		spec.Ingress.SharedPort = true
	}
	if g.SleepAfter != 0 {
		patch, _ := json.Marshal(map[string]string{"sleepAfter": time.Duration(g.SleepAfter).String()}) // nothing in it can fail
		spec.Overrides = map[string]runtime.RawExtension{"clusters": {Raw: patch}}
	}
	return *spec.DeepCopy()
}

// Spec returns the SSH gateway as its object has it.
func (s SSHGateway) Spec(gateway string) api.SSHGatewaySpec {
	return api.SSHGatewaySpec{Gateway: gateway, Listen: s.Listen, Size: api.NodeSize{CPUs: int64(s.CPUs), MemoryMiB: int64(s.Memory >> 20)}}
}

func (c *checker) gateway(g *Gateway, shared SharedPort) {
	c.require(g.Operator != "", "gateway.operator", "give the DID of your own account, whose vouches admit tenants")
	c.add("gateway.operator", api.CheckDID(g.Operator))
	g.Policy = strings.ToLower(g.Policy)
	c.require(slices.Contains([]string{"", "tangled-vouch", "only-me", "mutuals", "open"}, g.Policy), "gateway.policy", "choose tangled-vouch, only-me, mutuals or open")
	c.dids("gateway.admit", g.Admit, 1024)
	c.dids("gateway.bidders", g.Bidders, 64)
	if g.Endpoint == (api.MarketEndpoint{}) || g.Endpoint == (api.MarketEndpoint{SharedPort: true}) {
		c.require(shared.URL != "", "gateway", "tenants need an address: set sharedPort, or give endpoint.url")
	} else {
		c.require(!g.Endpoint.Dispatcher, "gateway.endpoint.dispatcher", "that would let the dispatcher read kubeconfigs: remove endpoint, and set sharedPort.dispatcher")
		c.ownEndpoint("gateway.endpoint", &g.Endpoint)
	}
	c.require(g.SleepAfter == 0 || time.Duration(g.SleepAfter) >= time.Second, "gateway.sleepAfter", "expected at least 1s")
	c.require(g.Quota.Accounts >= -1, "gateway.quota.accounts", "expected a count, or -1 for no limit")
	c.require(g.Quota.ClustersPerAccount >= -1, "gateway.quota.clustersPerAccount", "expected a count, or -1 for no limit")
	c.require(g.Quota.StoredPerAccount == 0 || g.Quota.StoredPerAccount >= 4<<20, "gateway.quota.storedPerAccount", "expected at least 4Mi: write the size with its unit")
	if s := g.SSH; s != nil {
		c.add("gateway.ssh.listen", CheckListen(s.Listen))
		c.require(s.CPUs >= 0 && s.CPUs <= 4096, "gateway.ssh.cpus", "expected 1 to 4096")
		c.require(s.Memory == 0 || s.Memory >= 512<<20 && s.Memory <= 64<<40, "gateway.ssh.memory", "expected 512Mi to 64Ti")
	}
}

func (c *checker) dids(setting string, dids []string, most int) {
	c.require(len(dids) <= most, setting, "list at most %d", most)
	for i, did := range dids {
		c.add(fmt.Sprintf("%s[%d]", setting, i), api.CheckDID(did))
	}
}
