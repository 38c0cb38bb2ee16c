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

// Gateway lets accounts serve themselves.
type Gateway struct {
	// Operator is required: your own account's DID. Berth needs no password of it.
	Operator string `json:"operator"`
	// Policy says whom that account admits: `tangled-vouch`, which is the default, `only-me`, `mutuals` or `open`. See
	// docs/market-reference.md#trust.
	Policy string `json:"policy,omitempty"`
	// Admit lists up to 1024 DIDs that are admitted whatever the policy says.
	Admit []string `json:"admit,omitempty"`
	// Endpoint is another origin than the shared port's own. It cannot be a dispatcher's, which would read the kubeconfigs.
	Endpoint api.MarketEndpoint `json:"endpoint,omitzero"`
	// Bidders are up to 64 DIDs that are asked for each VM, and that the console offers tenants to trust.
	Bidders []string `json:"bidders,omitempty"`
	// SleepAfter is how long a new cluster may be idle before it sleeps. Unset, it never does.
	SleepAfter Duration `json:"sleepAfter,omitzero"`
	// Quota limits what the accounts may use. See docs/gateway-reference.md#quotas.
	Quota GatewayQuota `json:"quota,omitzero"`
	// Suspend stops new clusters and new rentals.
	Suspend bool `json:"suspend,omitempty"`
	// SSH runs each SSH connection in a fresh VM. See docs/gateway.md#offer-vms-over-ssh.
	SSH *SSHGateway `json:"ssh,omitempty"`
}

// GatewayQuota is the part of api.GatewayQuota that admission goes by, as people write it.
type GatewayQuota struct {
	// Accounts is how many accounts may have signed in, each with its OAuth grant. The default is 1024, and `-1` means no limit.
	Accounts int `json:"accounts,omitempty"`
	// ClustersPerAccount is 5 by default, and `-1` means no limit.
	ClustersPerAccount int `json:"clustersPerAccount,omitempty"`
	// StoredPerAccount bounds the objects in all of an account's clusters. It is at least `4Mi`, and `1Gi` by default.
	StoredPerAccount Bytes `json:"storedPerAccount,omitempty"`
	// VolumesPerAccount bounds the sizes of the volumes in all of an account's clusters. It is at least `16Mi`, and `50Gi` by default.
	VolumesPerAccount Bytes `json:"volumesPerAccount,omitempty"`
	// LoadBalancerPortsPerAccount is how many of this machine's ports an account's Services may have. It is none by default.
	LoadBalancerPortsPerAccount int `json:"loadBalancerPortsPerAccount,omitempty"`
}

// SSHGateway is api.SSHGatewaySpec as people write it.
type SSHGateway struct {
	// Listen is required: a `HOST:PORT`, such as `:2222`.
	Listen string `json:"listen"`
	// CPUs is how many each VM has. The default is 1.
	CPUs int `json:"cpus,omitempty"`
	// Memory is each VM's, at least `512Mi`. The default is `1Gi`.
	Memory Bytes `json:"memory,omitempty"`
}

// Spec returns the gateway as its object has it.
func (g Gateway) Spec(network api.MarketAccess) api.GatewaySpec {
	spec := api.GatewaySpec{
		Profile: api.ProfileProd, Suspend: g.Suspend, Network: network, Ingress: g.Endpoint, BidderDIDs: g.Bidders,
		Admission: api.Admission{Operator: g.Operator, Policy: g.Policy, Accounts: g.Admit},
		Quota: api.GatewayQuota{
			Accounts: api.Cap(g.Quota.Accounts), ClustersPerAccount: api.Cap(g.Quota.ClustersPerAccount), StoredBytesPerAccount: api.Cap(g.Quota.StoredPerAccount),
			VolumeBytesPerAccount: api.Cap(g.Quota.VolumesPerAccount), LoadBalancerPortsPerAccount: api.Cap(g.Quota.LoadBalancerPortsPerAccount),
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
	c.require(g.Quota.VolumesPerAccount == 0 || g.Quota.VolumesPerAccount >= 16<<20, "gateway.quota.volumesPerAccount", "expected at least 16Mi: write the size with its unit")
	c.require(g.Quota.LoadBalancerPortsPerAccount >= -1, "gateway.quota.loadBalancerPortsPerAccount", "expected a count, or -1 for no limit")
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
