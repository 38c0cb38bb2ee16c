package config

import (
	"crypto/x509"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"
)

// MaxNodes is the most nodes that the scaler keeps for one cluster. It is half of a cluster's claims, so that all can be replaced at once.
const MaxNodes = 32

// Nodes says how clusters get worker nodes. A cluster's spec may override the first three.
type Nodes struct {
	// Max is the most nodes of one cluster, from 1 to 32.
	Max int `json:"max"`
	// PodsPerNode is the number of pods for which one node is rented, from 1 to 110.
	PodsPerNode int `json:"podsPerNode"`
	// Hold is how long a node is kept when it is not needed, at least `1s`.
	Hold Duration `json:"hold"`
	// Smallest is the least that a node is rented with.
	Smallest NodeSize `json:"smallest"`
	// Shared is the most that is rented for several pods together. One pod alone gets what it needs.
	Shared NodeSize `json:"shared"`
	// Lifetime is the length of a node's contract, at least `1m`. A bidder that sells only shorter ones declines.
	Lifetime Duration `json:"lifetime"`
	// BootTimeout is the time for each step of a guest's start. Unset, it is `2m`, and `10m` on a local market. Raise it for bidders
	// without KVM.
	BootTimeout Duration `json:"bootTimeout,omitzero"`
	// BidderPause is how long a bidder whose guest failed is left out of that cluster's requests.
	BidderPause Duration `json:"bidderPause"`
	// Policy says whose bids are taken, in place of the requester's own. See docs/market-reference.md#trust.
	Policy string `json:"policy,omitempty"`
	// PolicyArgs are that policy's arguments.
	PolicyArgs map[string]string `json:"policyArgs,omitempty"`
	// UserData is a `#cloud-config` for every rented node. It is published for anyone to read.
	UserData string `json:"userData,omitempty" yaml:"lines"`
	// Mirrors maps a registry's host, or `"*"` for all, to up to 8 URLs that nodes try first.
	Mirrors map[string][]string `json:"mirrors,omitempty"`
	// Registries says how to reach up to 32 registries or mirrors, each by its host. See docs/nodes.md#use-a-private-registry.
	Registries map[string]Registry `json:"registries,omitempty"`
	// Downloads says where the programs for nodes come from.
	Downloads Downloads `json:"downloads,omitzero"`
}

// Registry says how nodes reach a registry.
type Registry struct {
	// CA is the authority of its certificate, in PEM. Unset, the node's own authorities are trusted.
	CA string `json:"ca,omitempty" yaml:"lines"`
	// PlainHTTP is for a registry without TLS.
	PlainHTTP bool `json:"plainHTTP,omitempty"`
	// Username and the password reach only the local nodes and own machines of the operator's clusters.
	Username string `json:"username,omitempty"`
	// Password goes with `username`.
	Password string `json:"password,omitempty"`
}

// NodeSize is the size of a VM.
type NodeSize struct {
	// CPUs is at least 1.
	CPUs int `json:"cpus"`
	// Memory is at least `512Mi`.
	Memory Bytes `json:"memory"`
	// Disk is at least `2Gi`.
	Disk Bytes `json:"disk"`
}

// Downloads says where the programs for nodes come from.
type Downloads struct {
	// Dir is searched before `nodes/` in the cache, and is laid out like it.
	Dir string `json:"dir,omitempty"`
	// Base is an origin that serves `/downloads/SHA256/berth`. Unset, that is the requester's.
	Base string `json:"base,omitempty"`
	// Agent maps both `x86_64` and `aarch64` to the sha256 of the Berth that nodes run. Unset, that is the daemon's own binary. It needs
	// `dir` or `base`, and a file in `dir` that is missing or differs stops the start.
	Agent map[string]string `json:"agent,omitempty"`
}

func defaultNodes() Nodes {
	return Nodes{
		Max: 10, PodsPerNode: 8, Hold: Duration(2 * time.Minute), Lifetime: Duration(24 * time.Hour), BidderPause: Duration(2 * time.Minute),
		Smallest: NodeSize{CPUs: 1, Memory: 2 << 30, Disk: 20 << 30}, Shared: NodeSize{CPUs: 4, Memory: 16 << 30, Disk: 100 << 30},
	}
}

func (c *checker) nodes(n *Nodes) {
	c.require(n.Max >= 1 && n.Max <= MaxNodes, "nodes.max", "expected 1 to %d", MaxNodes)
	c.require(n.PodsPerNode >= 1 && n.PodsPerNode <= 110, "nodes.podsPerNode", "expected 1 to 110")
	c.require(time.Duration(n.Hold) >= time.Second, "nodes.hold", "expected at least 1s")
	c.require(time.Duration(n.Lifetime) >= time.Minute, "nodes.lifetime", "expected at least 1m")
	c.require(n.BootTimeout == 0 || time.Duration(n.BootTimeout) >= time.Second && time.Duration(n.BootTimeout) <= 24*time.Hour, "nodes.bootTimeout", "expected 1s to 24h")
	c.require(time.Duration(n.BidderPause) >= time.Second, "nodes.bidderPause", "expected at least 1s")
	c.nodeSize("nodes.smallest", n.Smallest)
	c.nodeSize("nodes.shared", n.Shared)
	c.policy("nodes", &n.Policy, n.PolicyArgs)
	header, _, _ := strings.Cut(strings.TrimLeft(n.UserData, "\ufeff \t\r\n"), "\n")
	c.require(n.UserData == "" || strings.EqualFold(strings.TrimSpace(header), "#cloud-config") && len(n.UserData) <= 64<<10,
		"nodes.userData", "expected up to 64 KiB that start with the line #cloud-config")
	c.mirrors(n.Mirrors)
	c.registries(n.Registries)
	c.downloads(&n.Downloads)
}

func (c *checker) nodeSize(at string, size NodeSize) {
	c.require(size.CPUs >= 1 && size.CPUs <= 4096, at+".cpus", "expected 1 to 4096")
	c.require(size.Memory >= 512<<20 && size.Memory <= 64<<40, at+".memory", "expected 512Mi to 64Ti")
	c.require(size.Disk >= 2<<30 && size.Disk <= 64<<40, at+".disk", "expected 2Gi to 64Ti")
}

func (c *checker) mirrors(mirrors map[string][]string) {
	c.require(len(mirrors) <= 32, "nodes.mirrors", "at most 32 registries can have mirrors")
	for _, written := range slices.Sorted(maps.Keys(mirrors)) {
		at, registry, urls := "nodes.mirrors."+written, strings.ToLower(written), mirrors[written]
		c.require(registry == "*" || isRegistry(registry), at,
			"name a registry by its host, such as registry.example.org, or all with \"*\"")
		c.require(len(urls) >= 1 && len(urls) <= 8, at, "expected 1 to 8 URLs")
		for i, url := range urls {
			c.plainURL(fmt.Sprintf("%s[%d]", at, i), url)
		}
		delete(mirrors, written)
		mirrors[registry] = urls
	}
}

func isRegistry(host string) bool {
	return regexp.MustCompile(`^[a-z0-9][-a-z0-9.]{0,252}(:[0-9]{1,5})?$`).MatchString(host)
}

func (c *checker) registries(registries map[string]Registry) {
	c.require(len(registries) <= 32, "nodes.registries", "at most 32 registries can be described")
	for _, written := range slices.Sorted(maps.Keys(registries)) {
		at, host, r := "nodes.registries."+written, strings.ToLower(written), registries[written]
		c.require(isRegistry(host), at, "name a registry by its host and any port, such as registry.example.org:5000")
		c.require(r.CA == "" || len(r.CA) <= 64<<10 && x509.NewCertPool().AppendCertsFromPEM([]byte(r.CA)), at+".ca", "expected up to 64 KiB of certificates in PEM, and not a file's path")
		c.require(r.CA == "" || !r.PlainHTTP, at+".plainHTTP", "a registry without TLS has no ca: remove one of them")
		c.require((r.Username == "") == (r.Password == "") && !strings.Contains(r.Username, ":"), at+".username", "give both a username without a colon and a password")
		delete(registries, written)
		registries[host] = r
	}
}

// plainURL admits nothing that would need quoting in a guest's files and scripts.
func (c *checker) plainURL(setting, value string) {
	c.webURL(setting, value)
	c.require(len(value) <= 2048 && regexp.MustCompile(`^https?://[-a-zA-Z0-9._~:/]+$`).MatchString(value), setting, "write the URL with letters, digits and -._~:/ alone")
}

func (c *checker) downloads(d *Downloads) {
	c.absolute("nodes.downloads.dir", d.Dir)
	if d.Base = strings.TrimRight(d.Base, "/"); d.Base != "" {
		c.plainURL("nodes.downloads.base", d.Base)
	}
	if d.Agent == nil {
		return
	}
	sums := map[string]string{}
	for arch, sum := range d.Agent {
		sums[strings.ToLower(arch)] = strings.ToLower(sum)
	}
	d.Agent = sums
	isSum := regexp.MustCompile(`^[0-9a-f]{64}$`).MatchString
	c.require(len(sums) == 2 && isSum(sums["x86_64"]) && isSum(sums["aarch64"]), "nodes.downloads.agent", "give a sha256 for both x86_64 and aarch64")
	c.require(d.Dir != "" || d.Base != "", "nodes.downloads.agent", "say where these files are, with nodes.downloads.dir or nodes.downloads.base")
}
