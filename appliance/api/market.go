package api

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// MarketBidder sells this machine's VMs on the compute market. Deleting it ends its contracts.
//
// +kubebuilder:object:root=true
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name="Phase",type=string,JSONPath=".status.phase"
// +kubebuilder:printcolumn:name="DID",type=string,JSONPath=".status.did"
// +kubebuilder:printcolumn:name="Free CPUs",type=integer,JSONPath=".status.free.cpus"
// +kubebuilder:printcolumn:name="Free MiB",type=integer,JSONPath=".status.free.memoryMiB"
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=".metadata.creationTimestamp"
type MarketBidder struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Spec MarketBidderSpec `json:"spec"`
	// +optional
	Status MarketBidderStatus `json:"status,omitzero"`
}

// MarketBidderList is a list of bidders.
//
// +kubebuilder:object:root=true
type MarketBidderList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []MarketBidder `json:"items"`
}

// MarketRequester is an account that rents VMs. The ComputeContracts in its namespace name it.
// Deleting it releases them.
//
// +kubebuilder:object:root=true
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name="Phase",type=string,JSONPath=".status.phase"
// +kubebuilder:printcolumn:name="DID",type=string,JSONPath=".status.did"
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=".metadata.creationTimestamp"
type MarketRequester struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Spec MarketRequesterSpec `json:"spec"`
	// +optional
	Status MarketAppStatus `json:"status,omitzero"`
}

// MarketRequesterList is a list of requesters.
//
// +kubebuilder:object:root=true
type MarketRequesterList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []MarketRequester `json:"items"`
}

// MarketAppSpec is what bidders and requesters have in common.
type MarketAppSpec struct {
	Account MarketAccount `json:"account"`
	// Network says where the market is.
	// +optional
	Network MarketAccess `json:"network,omitzero"`
	// Comms says how the app hears from its peers. Empty means Both.
	// +optional
	Comms Comms `json:"comms,omitempty"`
	// Endpoint says how peers reach the app. On a local market it may be left out.
	// +optional
	Endpoint MarketEndpoint `json:"endpoint,omitzero"`
	// SharedOrigin replaces Endpoint with the origin of a gateway on this machine, which passes the market's calls on to a requester.
	// +kubebuilder:validation:MaxLength=300
	// +optional
	SharedOrigin string `json:"sharedOrigin,omitempty"`

	// Policy says whom the app trades with. Empty means those it vouches for.
	// +kubebuilder:validation:Pattern=`^((bidder-|requester-)?(tangled-vouch|only-me|mutuals)|open|under-4-cpus|bid-payload)$`
	// +optional
	Policy string `json:"policy,omitempty"`
	// PolicyArgs are maxCpus for under-4-cpus, and allowedPayloadNsids for bid-payload.
	// +kubebuilder:validation:MaxProperties=8
	// +optional
	PolicyArgs map[string]string `json:"policyArgs,omitempty"`
	// Trust lists DIDs, and handles in lowercase, that the app vouches for when it starts. One that is no longer listed keeps its vouch.
	// A handle goes on meaning the account that had it first.
	// +kubebuilder:validation:MaxItems=256
	// +kubebuilder:validation:items:MaxLength=253
	// +kubebuilder:validation:items:Pattern=`^(did:[a-z]+:[a-zA-Z0-9._:%-]*[a-zA-Z0-9._-]|([a-z0-9][-a-z0-9]*\.)+[a-z][-a-z0-9]*)$`
	// +listType=atomic
	// +optional
	Trust []string `json:"trust,omitempty"`
	// Suspend stops new contracts. Those that exist go on until they end.
	// +optional
	Suspend bool `json:"suspend,omitempty"`
	// Stopped shuts the app down and keeps its state. It shows Pending.
	// +optional
	Stopped bool `json:"stopped,omitempty"`
}

// MarketAccount is an ordinary account on any PDS.
//
// +kubebuilder:validation:XValidation:rule="has(self.passwordRef) != has(self.grantRef)",message="give either passwordRef or grantRef"
type MarketAccount struct {
	// Handle is the account's handle or DID.
	// +kubebuilder:validation:MinLength=3
	// +kubebuilder:validation:MaxLength=253
	Handle string `json:"handle"`
	// PDS is the origin of the account's server. Empty means the one that its DID document names.
	// +kubebuilder:validation:MaxLength=2048
	// +kubebuilder:validation:Pattern=`^https?://`
	// +optional
	PDS string `json:"pds,omitempty"`
	// PasswordRef is the vault path of the account's app password.
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=512
	// +optional
	PasswordRef string `json:"passwordRef,omitempty"`

	// GrantRef is the vault path of an OAuth grant, which a gateway got when the account signed in.
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=512
	// +optional
	GrantRef string `json:"grantRef,omitempty"`
}

// MarketAccess says how a market is reached. A MarketNetwork publishes one for its apps.
type MarketAccess struct {
	// PLCURL is the directory of did:plc identities. Empty means https://plc.directory.
	// +kubebuilder:validation:Pattern=`^https?://`
	// +optional
	PLCURL string `json:"plcUrl,omitempty"`
	// Relays are the origins where offerings are listed. There is no default.
	// +kubebuilder:validation:MaxItems=8
	// +kubebuilder:validation:items:Pattern=`^https?://`
	// +listType=atomic
	// +optional
	Relays []string `json:"relays,omitempty"`
	// Streams are the WebSocket URLs that are followed for peers' records. Each ends in /xrpc/network.bsky.jetstream.subscribeEvents or
	// /xrpc/com.atproto.sync.subscribeRepos. Without any, the firehose of each relay but Bluesky's is followed.
	// +kubebuilder:validation:items:Pattern=`^wss?://`
	// +kubebuilder:validation:MaxItems=8
	// +listType=atomic
	// +optional
	Streams []string `json:"streams,omitempty"`
	// IngressHost is the name under which a local market's dispatcher gives each app a subdomain.
	// +optional
	IngressHost string `json:"ingressHost,omitempty"`
	// Dispatcher is the origin of that dispatcher, for an app on another machine than the market's. The app keeps a tunnel open to it.
	// +kubebuilder:validation:MaxLength=300
	// +kubebuilder:validation:Pattern=`^https://`
	// +optional
	Dispatcher string `json:"dispatcher,omitempty"`
	// LinkRelay is the link ticket of the market's machine, which relays for the guests that such an app sells.
	// +kubebuilder:validation:MaxLength=1024
	// +optional
	LinkRelay string `json:"linkRelay,omitempty"`
	// CABundle holds certificates in PEM that are trusted beside the system's.
	// +kubebuilder:validation:MaxLength=65536
	// +optional
	CABundle string `json:"caBundle,omitempty"`
	// Hosts maps a name, with all its subdomains, or a name:port to the address:port that serves it.
	// Other names in records and DID documents are dialled only at public addresses.
	// +kubebuilder:validation:MaxProperties=64
	// +optional
	Hosts map[string]string `json:"hosts,omitempty"`
}

// Comms is how an app hears from its peers.
//
// +kubebuilder:validation:Enum=XRPC;Firehose;Both
type Comms string

// The comms modes.
const (
	CommsXRPC     Comms = "XRPC"
	CommsFirehose Comms = "Firehose"
	CommsBoth     Comms = "Both"
)

// MarketRequesterSpec is what is wanted of a requester.
type MarketRequesterSpec struct {
	MarketAppSpec `json:",inline"`

	// BidderDIDs are asked for every contract, beside the bidders that are found.
	// +kubebuilder:validation:MaxItems=64
	// +listType=atomic
	// +optional
	BidderDIDs []string `json:"bidderDids,omitempty"`
}

// MarketBidderSpec is what is wanted of a bidder.
type MarketBidderSpec struct {
	MarketAppSpec `json:",inline"`

	// +optional
	Sell Sale `json:"sell,omitzero"`
}

// Sale says what a bidder sells.
type Sale struct {
	// CPUs is how many of the host's CPUs guests share. Unset, one is kept back if the host has more than two.
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=4096
	// +optional
	CPUs int64 `json:"cpus,omitempty"`
	// MemoryMiB is what all guests have together. Unset, a quarter of the host's memory is kept back, and at least 1 GiB.
	// +kubebuilder:validation:Minimum=128
	// +optional
	MemoryMiB int64 `json:"memoryMiB,omitempty"`
	// CPUOvercommitPercent is how many vCPUs are sold for 100 CPUs. Unset means 100. Memory is never overcommitted.
	// +kubebuilder:validation:Minimum=100
	// +kubebuilder:validation:Maximum=6400
	// +optional
	CPUOvercommitPercent int64 `json:"cpuOvercommitPercent,omitempty"`
	// MaxDiskMiB is the largest disk of one guest. Unset means 100 GiB. Disks are sparse.
	// +kubebuilder:validation:Minimum=1024
	// +optional
	MaxDiskMiB int64 `json:"maxDiskMiB,omitempty"`
	// PerRequester caps what one account may rent at a time. Zero means no cap.
	// +optional
	PerRequester Capacity `json:"perRequester,omitzero"`
	// MaxGuests is how many guests the machine runs at a time. With that many it makes no bid. The default is 64.
	// +optional
	MaxGuests Cap `json:"maxGuests,omitempty"`
	// MaxBids is how many bids may be waiting for an accept, a quarter of them for one requester. The default is 20000.
	// +optional
	MaxBids Cap `json:"maxBids,omitempty"`
	// MaxLifetime is the longest that a request's expiresAt may ask for. Unset means 24h.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="duration(self) >= duration('1m')",message="expected a duration of at least 1m, such as 72h"
	// +optional
	MaxLifetime *metav1.Duration `json:"maxLifetime,omitempty"`
	// BandwidthMbit caps each guest's traffic, in megabits a second. Unset, there is no cap.
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=1000000
	// +optional
	BandwidthMbit int64 `json:"bandwidthMbit,omitempty"`
	// AllowMail opens outbound port 25 to guests.
	// +optional
	AllowMail bool `json:"allowMail,omitempty"`
	// AllowEmulation sells guests although KVM does not work. They are then many times as slow. A local market always does.
	// +optional
	AllowEmulation bool `json:"allowEmulation,omitempty"`
	// Image replaces Berth's own guest image.
	// +optional
	Image GuestImage `json:"image,omitzero"`
}

// GuestImage names a disk image with cloud-init.
type GuestImage struct {
	// URL is where the qcow2 file is fetched.
	// +kubebuilder:validation:Pattern=`^https?://`
	URL string `json:"url"`
	// SHA256 is that file's checksum, in hexadecimal.
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{64}$`
	SHA256 string `json:"sha256"`
}

// Capacity is an amount of vCPUs and memory.
type Capacity struct {
	// +kubebuilder:validation:Minimum=0
	// +optional
	CPUs int64 `json:"cpus"`
	// +kubebuilder:validation:Minimum=0
	// +optional
	MemoryMiB int64 `json:"memoryMiB"`
}

// AppPhase sums up the state of a bidder or a requester.
//
// +kubebuilder:validation:Enum=Pending;Ready;Suspended;Deleting;Failed
type AppPhase string

// The phases of an app. One that cannot start stays Pending, says why, and keeps trying.
const (
	AppPending   AppPhase = "Pending"
	AppReady     AppPhase = "Ready"
	AppSuspended AppPhase = "Suspended"
	AppDeleting  AppPhase = "Deleting"
	// AppFailed is only in a local market's list of apps, for one whose settings must change.
	AppFailed AppPhase = "Failed"
)

// MarketAppStatus is what was observed of a bidder or a requester.
type MarketAppStatus struct {
	// +optional
	Phase AppPhase `json:"phase,omitempty"`
	// +optional
	Message string `json:"message,omitempty"`
	// ObservedGeneration is the generation of the spec that the phase is about.
	// +optional
	ObservedGeneration int64 `json:"observedGeneration,omitempty"`
	// DID is the account's DID, from the first login on.
	// +optional
	DID string `json:"did,omitempty"`
	// Endpoint is the origin at which peers reach the app.
	// +optional
	Endpoint string `json:"endpoint,omitempty"`
	// Conditions has Ready. When that is false, its reason is Provisioning, Failed, Stopped, Suspended or Deleting.
	// +listType=map
	// +listMapKey=type
	// +optional
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// MarketBidderStatus is what was observed of a bidder.
type MarketBidderStatus struct {
	MarketAppStatus `json:",inline"`

	// Accelerator is what new guests run under: kvm, or tcg, which is software emulation.
	// +optional
	Accelerator string `json:"accelerator,omitempty"`
	// Capacity is what is for sale.
	// +optional
	Capacity Capacity `json:"capacity,omitzero"`
	// Free is the capacity that is not sold.
	// +optional
	Free *Capacity `json:"free,omitempty"`
	// +listType=atomic
	// +optional
	Guests []SoldGuest `json:"guests,omitempty"`
	// Declines are the last 20 requests that got no bid or no receipt since the bidder started, oldest first.
	// +listType=atomic
	// +optional
	Declines []Decline `json:"declines,omitempty"`
	// +listType=atomic
	// +optional
	Usage []Usage `json:"usage,omitempty"`
	// Quotas says how much is taken of sell.maxGuests and sell.maxBids.
	// +listType=atomic
	// +optional
	Quotas []QuotaUsage `json:"quotas,omitempty"`
}

// SoldGuest is a guest that takes up some of a bidder's capacity.
type SoldGuest struct {
	ID        string `json:"id"`
	Requester string `json:"requester"`
	Role      string `json:"role"`
	Capacity  `json:",inline"`
	Since     metav1.Time `json:"since"`
	ExpiresAt metav1.Time `json:"expiresAt"`
	// State is Running, Paused while the host's disk is nearly full, or Stopped until it is started again. It is empty before the first start.
	// +optional
	State string `json:"state,omitempty"`
}

// Decline is a request that a bidder turned down.
type Decline struct {
	At        metav1.Time `json:"at"`
	Requester string      `json:"requester"`
	// Kind is capacity, unservable, policy or suspended.
	Kind   string `json:"kind"`
	Reason string `json:"reason"`
}

// Usage is how long an account's VMs have run in all.
type Usage struct {
	Account   string `json:"account"`
	VMSeconds int64  `json:"vmSeconds"`
}
