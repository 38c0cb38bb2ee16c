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

// Market makes this machine a bidder, a requester or both. Each needs an account of its own.
type Market struct {
	Bidder    *Bidder  `json:"bidder,omitempty"`
	Requester *Party   `json:"requester,omitempty"`
	PLCURL    string   `json:"plcUrl,omitempty"`
	Relays    []string `json:"relays,omitempty"`
	// CAFile and Hosts are for a private market, as in api.MarketAccess.
	CAFile string            `json:"caFile,omitempty"`
	Hosts  map[string]string `json:"hosts,omitempty"`
}

// Party is an account and how it trades. api.MarketAppSpec explains the settings.
type Party struct {
	Handle string `json:"handle"`
	// Password is an app password. The daemon moves it to the vault.
	Password   string             `json:"password"`
	PDS        string             `json:"pds,omitempty"`
	Trust      []string           `json:"trust,omitempty"`
	Policy     string             `json:"policy,omitempty"`
	PolicyArgs map[string]string  `json:"policyArgs,omitempty"`
	Comms      string             `json:"comms,omitempty"`
	Endpoint   api.MarketEndpoint `json:"endpoint,omitzero"`
	Suspend    bool               `json:"suspend,omitempty"`
}

// Bidder is a party that sells.
type Bidder struct {
	Party
	Sell Sale `json:"sell,omitzero"`
}

// Sale is api.Sale as people write it.
type Sale struct {
	Share
	// CPUOvercommit is how many vCPUs are sold for each CPU.
	CPUOvercommit float64        `json:"cpuOvercommit,omitempty"`
	MaxDisk       Bytes          `json:"maxDisk,omitempty"`
	PerRequester  Share          `json:"perRequester,omitzero"`
	MaxGuests     int            `json:"maxGuests,omitempty"`
	MaxLifetime   Duration       `json:"maxLifetime,omitempty"`
	BandwidthMbit int            `json:"bandwidthMbit,omitempty"`
	AllowMail     bool           `json:"allowMail,omitempty"`
	Image         api.GuestImage `json:"image,omitzero"`
}

// Share is a part of the machine.
type Share struct {
	CPUs   int   `json:"cpus,omitempty"`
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

// Access returns where the market is, as objects have it.
func (m Market) Access(caBundle string) api.MarketAccess {
	return api.MarketAccess{PLCURL: m.PLCURL, Relays: m.Relays, CABundle: caBundle, Hosts: m.Hosts}
}

// Spec returns a party's settings as its object has them.
func (m Market) Spec(p Party, passwordRef, caBundle string) api.MarketAppSpec {
	return *(&api.MarketAppSpec{
		Account: api.MarketAccount{Handle: p.Handle, PDS: p.PDS, PasswordRef: passwordRef},
		Network: m.Access(caBundle),
		Comms:   api.Comms(p.Comms), Endpoint: p.Endpoint, Policy: p.Policy, PolicyArgs: p.PolicyArgs, Trust: p.Trust, Suspend: p.Suspend,
	}).DeepCopy()
}

// Spec returns the sale as a bidder's object has it.
func (s Sale) Spec() api.Sale {
	sale := api.Sale{
		CPUs: int64(s.CPUs), MemoryMiB: int64(s.Memory >> 20), CPUOvercommitPercent: int64(s.CPUOvercommit*100 + 0.5), MaxDiskMiB: int64(s.MaxDisk >> 20),
		PerRequester:  api.Capacity{CPUs: int64(s.PerRequester.CPUs), MemoryMiB: int64(s.PerRequester.Memory >> 20)},
		BandwidthMbit: int64(s.BandwidthMbit), AllowMail: s.AllowMail, Image: s.Image, MaxGuests: api.Cap(s.MaxGuests),
	}
	if s.MaxLifetime != 0 {
		sale.MaxLifetime = &metav1.Duration{Duration: time.Duration(s.MaxLifetime)}
	}
	return sale
}

func (c *checker) market(m *Market, links Links) {
	if m.PLCURL != "" {
		c.origin("market.plcUrl", &m.PLCURL)
	}
	c.require(len(m.Relays) <= 8, "market.relays", "at most 8 relays are followed")
	for i := range m.Relays {
		c.origin(fmt.Sprintf("market.relays[%d]", i), &m.Relays[i])
	}
	c.absolute("market.caFile", m.CAFile)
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
		c.require(b.Endpoint != api.MarketEndpoint{}, "market.bidder", "requesters need an endpoint: give endpoint.url, or endpoint.dispatcher behind NAT")
		c.sale("market.bidder.sell.", &b.Sell)
	}
}

func (c *checker) origin(setting string, value *string) {
	c.webURL(setting, *value)
	if scheme, rest, ok := strings.Cut(*value, "://"); ok {
		*value = strings.ToLower(scheme) + "://" + strings.TrimSuffix(rest, "/")
	}
}

func (c *checker) party(at string, p *Party, m *Market, links Links) {
	if p.Handle = strings.TrimPrefix(strings.TrimSpace(p.Handle), "@"); api.CheckDID(p.Handle) != nil {
		p.Handle = strings.ToLower(p.Handle)
		c.require(regexp.MustCompile(`^[a-z0-9-]+(\.[a-z0-9-]+)+$`).MatchString(p.Handle) && len(p.Handle) <= 253,
			at+".handle", "expected the account's handle, like rack7.example.org, or its DID")
	}
	c.require(p.Password != "", at+".password", "give an app password of the account")
	if p.PDS != "" {
		c.origin(at+".pds", &p.PDS)
	}
	c.require(len(p.Trust) <= 256, at+".trust", "list at most 256, and add more with `berth market trust add`")
	for i, did := range p.Trust {
		c.add(fmt.Sprintf("%s.trust[%d]", at, i), api.CheckDID(did))
	}
	c.policy(at, &p.Policy, p.PolicyArgs)
	mode, ok := map[string]api.Comms{"": "", "xrpc": api.CommsXRPC, "firehose": api.CommsFirehose, "both": api.CommsBoth}[strings.ToLower(p.Comms)]
	p.Comms = string(mode)
	c.require(ok, at+".comms", "choose XRPC, Firehose or Both")
	c.require(mode != api.CommsFirehose || len(m.Relays) > 0, at+".comms", "the firehose needs a relay: add one to market.relays")
	switch e := &p.Endpoint; {
	case e.Dispatcher:
		c.require(*e == api.MarketEndpoint{Dispatcher: true}, at+".endpoint", "dispatcher replaces the other settings: remove them")
		c.require(links.Relay != "", at+".endpoint.dispatcher", "set links.relay to the ticket that `berth link show` prints on the public Berth")
	case e.SharedPort:
		c.require(*e == api.MarketEndpoint{SharedPort: true}, at+".endpoint", "sharedPort replaces the other settings: remove them")
	case *e != api.MarketEndpoint{}:
		c.ownEndpoint(at+".endpoint", e)
	}
}

func (c *checker) ownEndpoint(at string, e *api.MarketEndpoint) {
	c.origin(at+".url", &e.URL)
	c.require(strings.HasPrefix(e.URL, "https://") && len(e.URL) <= 300, at+".url", "expected an origin like https://rack7.example.org")
	c.certificateSource(at, e.Listen, e.CertFile, e.KeyFile, e.ACMEDirectory)
}

func (c *checker) sale(at string, s *Sale) {
	for _, share := range []struct {
		at string
		Share
	}{{at, s.Share}, {at + "perRequester.", s.PerRequester}} {
		c.require(share.CPUs >= 0 && share.CPUs <= 4096, share.at+"cpus", "expected 1 to 4096")
		c.require(share.Memory == 0 || share.Memory >= 256<<20, share.at+"memory", "a guest needs at least 256Mi: write the size with its unit, like 8Gi")
	}
	c.require(s.CPUOvercommit == 0 || s.CPUOvercommit >= 1 && s.CPUOvercommit <= 64, at+"cpuOvercommit", "expected a ratio from 1 to 64")
	c.require(s.MaxGuests >= -1, at+"maxGuests", "expected a count, or -1 for no limit")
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
