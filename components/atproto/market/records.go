// Package market is the wire protocol of the socialweb compute market: its records, their keys, its four methods,
// and what a bidder and a requester do alike. Unknown fields and kinds are ignored.
package market

import (
	"maps"
	"time"

	"github.com/berth/berth/components/atproto"
)

const prefix = "com.publicdomainrelay.temp."

// The collections.
const (
	OfferingNSID   = prefix + "market.offering"
	HeartbeatNSID  = prefix + "market.heartbeat"
	RelaysNSID     = prefix + "market.relays"
	VMNSID         = prefix + "compute.vm"
	RFPNSID        = prefix + "market.rfp"
	ConfigNSID     = prefix + "compute.config.wif.simple"
	FreeNSID       = prefix + "market.bids.free"
	BidNSID        = prefix + "market.bid"
	AcceptNSID     = prefix + "market.accept"
	ReceiptNSID    = prefix + "market.receipt"
	EventNSID      = prefix + "market.event"
	OnNetworkNSID  = prefix + "compute.events.vm.onNetwork"
	HostKeysNSID   = prefix + "compute.events.vm.hostKeys"
	TerminatedNSID = prefix + "compute.events.vm.terminated"
	DeleteNSID     = prefix + "compute.events.vm.delete"
	RolesNSID      = "com.fedproxy.rbac"
	PolicyNSID     = "computer.socialweb.temp.policy.ghalite"
)

// The protocol's windows.
const (
	HeartbeatEvery = time.Minute
	HeartbeatFresh = 5 * time.Minute
	RFPOpen        = 10 * time.Minute
	BidOpen        = 24 * time.Hour
	ReceiptWithin  = 5 * time.Minute
	// Reservation is how long an accept holds capacity while its VM does not exist.
	Reservation = 10 * time.Minute
	// Lifetime is a contract's, unless its VM asks for another. The guest ends Grace later.
	Lifetime = 24 * time.Hour
	Grace    = 10 * time.Minute
)

// Offering says what a bidder sells and where it is reached.
type Offering struct {
	AppliesTo []string   `json:"appliesTo"`
	Endpoints []Endpoint `json:"endpoints,omitempty"`
	// EndpointURL is the older generation's only endpoint.
	EndpointURL string `json:"endpointUrl,omitempty"`
	MaxCPUs     int64  `json:"maxCpus,omitempty"`
	MaxMem      string `json:"maxMem,omitempty"`
	CreatedAt   string `json:"createdAt"`
	RefreshedAt string `json:"refreshedAt,omitempty"`
	WithdrawnAt string `json:"withdrawnAt,omitempty"`
}

// Heartbeat shows that a bidder is alive.
type Heartbeat struct {
	Offering  atproto.URI `json:"offering"`
	CreatedAt string      `json:"createdAt"`
}

// VM is what a requester asks for. It is not signed: the RFP's reference pins it.
type VM struct {
	Role       string    `json:"role"`
	UserData   string    `json:"user_data"`
	Kind       string    `json:"kind,omitempty"`
	CPUs       *int64    `json:"cpus,omitempty"`
	Mem        string    `json:"mem,omitempty"`
	Disk       string    `json:"disk,omitempty"`
	ExpiresAt  string    `json:"expiresAt,omitempty"`
	NestedVirt bool      `json:"nestedVirt,omitempty"`
	Image      *struct{} `json:"image,omitempty"`
	CreatedAt  string    `json:"createdAt,omitempty"`
}

// RFP asks for bids.
type RFP struct {
	Payload   atproto.Ref   `json:"payload"`
	Domain    string        `json:"domain,omitempty"`
	SubmitBid string        `json:"submitBid,omitempty"`
	Policies  []atproto.Ref `json:"policies,omitempty"`
	CreatedAt string        `json:"createdAt,omitempty"`
	// Endpoints stand in for a service that is no URL, which other bidders could not parse. Only Berth reads them.
	Endpoints []Endpoint `json:"endpoints,omitempty"`
}

// Policy is a check that a requester attaches to its RFP. The workflow that comes with it is never run.
type Policy struct {
	Name     string            `json:"name"`
	Args     map[string]string `json:"args,omitempty"`
	Policies []Policy          `json:"policies,omitempty"`
}

// Config says who issues a guest's workload tokens.
type Config struct {
	IssuerURI  string `json:"issuer_uri"`
	Actx       string `json:"actx"`
	Subject    string `json:"subject"`
	AcceptPath string `json:"accept_path"`
	CreatedAt  string `json:"createdAt"`
	// TokenPath is written by the Go implementation, and never by Berth.
	TokenPath string `json:"token_path,omitempty"`
}

// Roles lists the tokens that a requester wants one guest to get.
type Roles struct {
	Roles     map[string]Role `json:"roles"`
	Policies  struct{}        `json:"policies"`
	CreatedAt string          `json:"createdAt"`
}

// Role is one of those tokens, under a name.
type Role struct {
	Name  string    `json:"role_name"`
	Token RoleToken `json:"definition"`
}

// RoleToken has a token's claims.
type RoleToken struct {
	Issuer   string   `json:"iss"`
	Audience string   `json:"aud"`
	Subject  string   `json:"sub"`
	Policies []string `json:"policies"`
}

// Price is the payload of a bid. No payment is settled, whatever it says.
type Price struct {
	Reason    string `json:"reason"`
	Cost      int64  `json:"cost"`
	CreatedAt string `json:"createdAt,omitempty"`
}

// Bid answers an RFP.
type Bid struct {
	RFP     atproto.Ref `json:"rfp"`
	Payload atproto.Ref `json:"payload"`
	Config  atproto.Ref `json:"config,omitzero"`
	// BidConfig and SubmitAccept are for the older generation.
	BidConfig    atproto.Ref `json:"bidConfig,omitzero"`
	SubmitAccept string      `json:"submitAccept,omitempty"`
	CreatedAt    string      `json:"createdAt,omitempty"`
}

// Accept takes a bid.
type Accept struct {
	RFP         atproto.Ref `json:"rfp"`
	Bid         atproto.Ref `json:"bid"`
	SubmitEvent string      `json:"submitEvent,omitempty"`
	CreatedAt   string      `json:"createdAt,omitempty"`
	// Endpoints are like those of an RFP.
	Endpoints []Endpoint `json:"endpoints,omitempty"`
}

// Receipt closes the deal.
type Receipt struct {
	RFP         atproto.Ref `json:"rfp"`
	Bid         atproto.Ref `json:"bid"`
	Accept      atproto.Ref `json:"accept"`
	Payload     atproto.Ref `json:"payload,omitzero"`
	SubmitEvent string      `json:"submitEvent,omitempty"`
	CreatedAt   string      `json:"createdAt,omitempty"`
}

// Binding returns what a receipt's cid field must hold: the hash that ties it to the accept's very bytes.
func Binding(receipt atproto.Value, accept atproto.Record) (string, error) {
	meta := maps.Clone(receipt)
	delete(meta, "signatures")
	binding, err := atproto.Attestation(accept.Value, meta, accept.URI.Repo())
	return binding.String(), err
}

// CheckReceipt returns atproto.ErrInvalid unless a receipt is for exactly this accept.
func CheckReceipt(receipt atproto.Value, accept atproto.Record) error {
	var got Receipt
	var want Accept
	if err := receipt.Decode(&got); err != nil {
		return err
	}
	if err := accept.Value.Decode(&want); err != nil {
		return err
	}
	if got.Accept != accept.Ref() || got.RFP != want.RFP || got.Bid != want.Bid {
		return atproto.Invalid("the receipt names another accept, bid or RFP")
	}
	binding, err := Binding(receipt, accept)
	if claimed, _ := receipt["cid"].(string); err == nil && claimed != binding {
		return atproto.Invalid("the receipt's cid does not bind it to the accept")
	}
	return err
}

// Event ties a payload to a contract.
type Event struct {
	Receipt   atproto.Ref `json:"receipt"`
	Payload   atproto.Ref `json:"payload"`
	CreatedAt string      `json:"createdAt,omitempty"`
}

// Payload has the fields of vm.onNetwork, vm.hostKeys, vm.terminated and vm.delete. Each uses a few.
type Payload struct {
	Address    string      `json:"address,omitempty"`
	Tag        string      `json:"tag,omitempty"`
	Keys       []HostKey   `json:"keys,omitempty"`
	Reason     string      `json:"reason,omitempty"`
	ExitCode   *int64      `json:"exitCode,omitempty"`
	Request    atproto.Ref `json:"request,omitzero"`
	ObservedAt string      `json:"observedAt,omitempty"`
	CreatedAt  string      `json:"createdAt"`
}

// HostKey is a key of a guest's sshd.
type HostKey struct {
	Type string `json:"type"`
	// PublicKey is the base64 blob alone.
	PublicKey   string `json:"publicKey"`
	Fingerprint string `json:"fingerprint"`
}

// The reasons for a termination that a bidder itself causes.
const (
	ReasonDeleted    = "deleted_on_request"
	ReasonExpired    = "expired"
	ReasonHostReboot = "host_reboot"
	ReasonVMMExited  = "vmm_exited"
)
