package config

import (
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
)

// InVault stands where a password was, and means that the vault has it.
const InVault = "xxxxx"

// PublicNetwork is the market.network of the live market.
const PublicNetwork = "public"

// Market makes this machine a bidder, a requester or both. Each needs an account of its own.
type Market struct {
	// Network is `public` for the live market. It supplies `relays` and `streams` where they are unset, and gives the bidder and the
	// requester an iroh endpoint unless they name another. See docs/market-reference.md#the-public-network.
	Network string `json:"network,omitempty"`
	// Bidder is the account that sells this machine's VMs.
	Bidder *Bidder `json:"bidder,omitempty"`
	// Requester is the account that rents VMs.
	Requester *Party `json:"requester,omitempty"`
	// PLCURL is the directory of `did:plc`. Unset, it is `https://plc.directory`.
	PLCURL string `json:"plcUrl,omitempty"`
	// Relays are up to 8 origins where offerings are listed.
	Relays []string `json:"relays,omitempty"`
	// Streams are up to 8 WebSocket URLs that are followed for peers' records: `wss://HOST/xrpc/network.bsky.jetstream.subscribeEvents`
	// or `wss://HOST/xrpc/com.atproto.sync.subscribeRepos`. Unset, the firehose of each relay but Bluesky's is followed, and a PDS can
	// be such a relay. See docs/market-reference.md#streams.
	Streams []string `json:"streams,omitempty"`
	// CAFile holds certificates that the parties and the guests trust beside the public ones.
	CAFile string `json:"caFile,omitempty"`
	// Hosts maps up to 64 names with their subdomains, or `name:port`, to `address:port`, for a private market. Guests may reach those
	// too.
	Hosts map[string]string `json:"hosts,omitempty"`
	// Dumbpipe is the absolute path of n0's dumbpipe, which speaks iroh. Unset, it is the image's, the cache's or the one on the PATH, and
	// otherwise release 0.39.0 is fetched.
	Dumbpipe string `json:"dumbpipe,omitempty"`
}

// Party is an account and how it trades.
type Party struct {
	// Handle is required: the account's handle or DID.
	Handle string `json:"handle"`
	// Password is required: an app password. The daemon moves it to the vault.
	Password string `json:"password"`
	// PDS is the origin of the account's server. It is needed if the handle does not resolve or the PDS is not public.
	PDS string `json:"pds,omitempty"`
	// Trust lists up to 256 handles or DIDs to vouch for at each start. A handle goes on meaning the account that had it first.
	Trust []string `json:"trust,omitempty"`
	// Policy says whom it trades with. The default is `tangled-vouch`. See docs/market-reference.md#trust.
	Policy string `json:"policy,omitempty"`
	// PolicyArgs are that policy's arguments.
	PolicyArgs map[string]string `json:"policyArgs,omitempty"`
	// Comms is `XRPC`, `Firehose` or `Both`, which is the default. With `Firehose` the party neither makes nor takes the protocol's calls.
	Comms string `json:"comms,omitempty"`
	// Endpoint is where peers call. A bidder needs one, and a requester only for secrets and nodes. On the public network it is `iroh`
	// by default.
	Endpoint api.MarketEndpoint `json:"endpoint,omitzero"`
	// Suspend stops new contracts, and those that exist go on. A bidder withdraws its offering.
	Suspend bool `json:"suspend,omitempty"`
}

// Bidder is a party that sells.
type Bidder struct {
	Party
	// Sell says what is for sale.
	Sell Sale `json:"sell,omitzero"`
}

// Sale is api.Sale as people write it.
type Sale struct {
	// CPUs is how many of the host's CPUs the guests share, and the most that one guest has. Unset, that is all, less one if there are more than
	// two.
	CPUs int `json:"cpus,omitempty"`
	// Memory is what all guests have together, and is never overcommitted. Unset, a quarter of the host's is kept back, and at least 1
	// GiB. Guests, with 384 MiB each for QEMU, always leave the host 512 MiB.
	Memory Bytes `json:"memory,omitempty"`
	// CPUOvercommit is how many vCPUs are sold for each CPU, from 1 to 64. The default is 1.
	CPUOvercommit float64 `json:"cpuOvercommit,omitempty"`
	// MaxDisk is the largest disk of one guest, `100Gi` by default. Disks are sparse.
	MaxDisk Bytes `json:"maxDisk,omitempty"`
	// PerRequester caps what one account may rent at a time.
	PerRequester Share `json:"perRequester,omitzero"`
	// MaxGuests is how many guests the machine runs at a time. The default is 64, and `-1` means no limit.
	MaxGuests int `json:"maxGuests,omitempty"`
	// MaxBids is how many bids may be waiting for an accept, a quarter of them for one requester. The default is 20000, and `-1` means no limit.
	MaxBids int `json:"maxBids,omitempty"`
	// MaxLifetime is the longest that a request's `expiresAt` may ask for, `24h` by default. Without one, a contract lasts this long, or
	// 24 hours if that is less. A guest ends 10 minutes after its contract.
	MaxLifetime Duration `json:"maxLifetime,omitempty"`
	// BandwidthMbit caps each guest's traffic in each direction, in megabits a second. Unset, there is no cap.
	BandwidthMbit int `json:"bandwidthMbit,omitempty"`
	// AllowMail opens outbound TCP port 25 to guests.
	AllowMail bool `json:"allowMail,omitempty"`
	// AllowEmulation sells guests although KVM does not work. They are then many times as slow.
	AllowEmulation bool `json:"allowEmulation,omitempty"`
	// Image replaces Berth's own guest image. See docs/market-reference.md#the-guest-image.
	Image api.GuestImage `json:"image,omitzero"`
}

// Share is a part of the machine.
type Share struct {
	// CPUs counts vCPUs. Unset, there is no cap.
	CPUs int `json:"cpus,omitempty"`
	// Memory is at least `256Mi`. Unset, there is no cap.
	Memory Bytes `json:"memory,omitempty"`
}

// Redacted returns a copy without the passwords.
func (m Market) Redacted() Market {
	if m.Bidder != nil {
		m.Bidder = new(*m.Bidder)
		m.Bidder.Password = InVault
	}
	if m.Requester != nil {
		m.Requester = new(*m.Requester)
		m.Requester.Password = InVault
	}
	return m
}

// Access returns where the market is, as objects have it. The public network's addresses are never written into the
// configuration, so that a release can change them.
func (m Market) Access(caBundle string) api.MarketAccess {
	access := api.MarketAccess{PLCURL: m.PLCURL, Relays: m.Relays, Streams: m.Streams, CABundle: caBundle, Hosts: m.Hosts}
	if m.Network == PublicNetwork && len(m.Relays) == 0 {
		access.Relays = []string{"https://relay1.us-east.bsky.network", "https://relay.mini-cloud-0002.chadig.com"}
	}
	if m.Network == PublicNetwork && len(m.Streams) == 0 {
		access.Streams = []string{
			"wss://jetstream.us-east.bsky.network/xrpc/network.bsky.jetstream.subscribeEvents",
			"wss://jetstream.us-west.bsky.network/xrpc/network.bsky.jetstream.subscribeEvents",
			"wss://relay.mini-cloud-0002.chadig.com/xrpc/com.atproto.sync.subscribeRepos",
		}
	}
	return access
}

// EndpointOf returns the endpoint that a party names, or else its network's default.
func (m Market) EndpointOf(p Party) api.MarketEndpoint {
	if m.Network == PublicNetwork && p.Endpoint == (api.MarketEndpoint{}) {
		return api.MarketEndpoint{Iroh: true}
	}
	return p.Endpoint
}

// Spec returns a party's settings as its object has them.
func (m Market) Spec(p Party, passwordRef, caBundle string) api.MarketAppSpec {
	return *(&api.MarketAppSpec{
		Account: api.MarketAccount{Handle: p.Handle, PDS: p.PDS, PasswordRef: passwordRef},
		Network: m.Access(caBundle),
		Comms:   api.Comms(p.Comms), Endpoint: m.EndpointOf(p), Policy: p.Policy, PolicyArgs: p.PolicyArgs, Trust: p.Trust, Suspend: p.Suspend,
	}).DeepCopy()
}

// Spec returns the sale as a bidder's object has it.
func (s Sale) Spec() api.Sale {
	sale := api.Sale{
		CPUs: int64(s.CPUs), MemoryMiB: int64(s.Memory >> 20), CPUOvercommitPercent: int64(s.CPUOvercommit*100 + 0.5), MaxDiskMiB: int64(s.MaxDisk >> 20),
		PerRequester:  api.Capacity{CPUs: int64(s.PerRequester.CPUs), MemoryMiB: int64(s.PerRequester.Memory >> 20)},
		BandwidthMbit: int64(s.BandwidthMbit), AllowMail: s.AllowMail, Image: s.Image, MaxGuests: api.Cap(s.MaxGuests), MaxBids: api.Cap(s.MaxBids),
		AllowEmulation: s.AllowEmulation,
	}
	if s.MaxLifetime != 0 {
		sale.MaxLifetime = &metav1.Duration{Duration: time.Duration(s.MaxLifetime)}
	}
	return sale
}

func (c *checker) market(m *Market, links Links) {
	m.Network = strings.ToLower(strings.TrimSpace(m.Network))
	c.require(m.Network == "" || m.Network == PublicNetwork, "market.network", "choose public, or remove it and name your market's relays")
	if m.PLCURL != "" {
		c.origin("market.plcUrl", &m.PLCURL)
	}
	c.require(len(m.Relays) <= 8, "market.relays", "list at most 8")
	for i := range m.Relays {
		c.origin(fmt.Sprintf("market.relays[%d]", i), &m.Relays[i])
	}
	c.require(len(m.Streams) <= 8, "market.streams", "list at most 8")
	for i, stream := range m.Streams {
		c.add(fmt.Sprintf("market.streams[%d]", i), api.CheckStream(stream))
	}
	c.absolute("market.caFile", m.CAFile)
	c.absolute("market.dumbpipe", m.Dumbpipe)
	c.require(len(m.Hosts) <= 64, "market.hosts", "at most 64 names are mapped")
	for _, name := range slices.Sorted(maps.Keys(m.Hosts)) {
		_, err := netip.ParseAddrPort(m.Hosts[name])
		c.require(err == nil, "market.hosts", "%.80q is not an address with a port, like 192.168.1.5:443", m.Hosts[name])
	}
	if m.Requester != nil {
		c.party("market.requester", m.Requester, m, links)
	}
	if b := m.Bidder; b != nil {
		c.party("market.bidder", &b.Party, m, links)
		c.require(m.EndpointOf(b.Party) != api.MarketEndpoint{}, "market.bidder",
			"requesters need an endpoint: give endpoint.url, or set market.network or endpoint.iroh, which need no name or open port")
		c.sale("market.bidder.sell.", &b.Sell)
	}
}

func (c *checker) origin(setting string, value *string) {
	c.webURL(setting, *value)
	if scheme, rest, ok := strings.Cut(*value, "://"); ok {
		*value = strings.ToLower(scheme) + "://" + strings.TrimSuffix(rest, "/")
	}
}

func (c *checker) account(setting string, value *string) {
	var err error
	*value, err = api.ParseAccount(*value)
	c.add(setting, err)
}

func (c *checker) party(at string, p *Party, m *Market, links Links) {
	c.account(at+".handle", &p.Handle)
	c.require(p.Password != "", at+".password", "give an app password of the account")
	if p.PDS != "" {
		c.origin(at+".pds", &p.PDS)
	}
	c.require(len(p.Trust) <= 256, at+".trust", "list at most 256, and add more with `berth market trust add`")
	for i := range p.Trust {
		c.account(fmt.Sprintf("%s.trust[%d]", at, i), &p.Trust[i])
	}
	c.policy(at, &p.Policy, p.PolicyArgs)
	mode, ok := map[string]api.Comms{"": "", "xrpc": api.CommsXRPC, "firehose": api.CommsFirehose, "both": api.CommsBoth}[strings.ToLower(p.Comms)]
	p.Comms = string(mode)
	c.require(ok, at+".comms", "choose XRPC, Firehose or Both")
	c.require(mode != api.CommsFirehose || len(m.Access("").Relays)+len(m.Streams) > 0, at+".comms", "the firehose needs a relay or a stream: add one to market.streams")
	switch e := &p.Endpoint; {
	case e.Dispatcher:
		c.require(*e == api.MarketEndpoint{Dispatcher: true}, at+".endpoint", "dispatcher replaces the other settings: remove them")
		c.require(links.Relay != "", at+".endpoint.dispatcher", "set links.relay to the ticket that `berth link show` prints on the public Berth")
	case e.SharedPort:
		c.require(*e == api.MarketEndpoint{SharedPort: true}, at+".endpoint", "sharedPort replaces the other settings: remove them")
	case e.Iroh:
		c.require(*e == api.MarketEndpoint{Iroh: true}, at+".endpoint", "iroh replaces the other settings: remove them")
	case *e != api.MarketEndpoint{}:
		c.ownEndpoint(at+".endpoint", e)
	}
}

func (c *checker) ownEndpoint(at string, e *api.MarketEndpoint) {
	c.origin(at+".url", &e.URL)
	c.require(strings.HasPrefix(e.URL, "https://") && len(e.URL) <= 300, at+".url", "expected an origin like https://rack7.example.org")
	c.certificateSource(at, e.Listen, e.CertFile, e.KeyFile, e.ACMEDirectory)
}

func (c *checker) share(at string, s Share) {
	c.require(s.CPUs >= 0 && s.CPUs <= 4096, at+"cpus", "expected 1 to 4096")
	c.require(s.Memory == 0 || s.Memory >= 256<<20, at+"memory", "a guest needs at least 256Mi: write the size with its unit, like 8Gi")
}

func (c *checker) sale(at string, s *Sale) {
	c.share(at, Share{s.CPUs, s.Memory})
	c.share(at+"perRequester.", s.PerRequester)
	c.require(s.CPUOvercommit == 0 || s.CPUOvercommit >= 1 && s.CPUOvercommit <= 64, at+"cpuOvercommit", "expected a ratio from 1 to 64")
	c.require(s.MaxGuests >= -1, at+"maxGuests", "expected a count, or -1 for no limit")
	c.require(s.MaxBids >= -1, at+"maxBids", "expected a count, or -1 for no limit")
	c.require(s.MaxDisk == 0 || s.MaxDisk >= 1<<30, at+"maxDisk", "expected at least 1Gi")
	c.require(s.MaxLifetime == 0 || s.MaxLifetime >= Duration(time.Minute), at+"maxLifetime", "expected at least 1m")
	c.require(s.BandwidthMbit >= 0 && s.BandwidthMbit <= 1e6, at+"bandwidthMbit", "expected 1 to 1000000")
	if s.Image != (api.GuestImage{}) {
		c.origin(at+"image.url", &s.Image.URL)
		s.Image.SHA256 = strings.ToLower(s.Image.SHA256)
		c.require(regexp.MustCompile(`^[0-9a-f]{64}$`).MatchString(s.Image.SHA256), at+"image.sha256", "expected the image's 64 hexadecimal digits")
	}
}

func (c *checker) policy(at string, name *string, args map[string]string) {
	*name = strings.ToLower(*name)
	c.require(*name == "" || api.IsPolicy(*name),
		at+".policy", "choose tangled-vouch, only-me, mutuals, open, under-4-cpus or bid-payload")
	c.require(len(args) <= 8, at+".policyArgs", "a policy has at most 8 arguments")
}
