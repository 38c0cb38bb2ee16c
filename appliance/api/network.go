package api

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// MarketNetwork is a whole private market on this machine, with its apps. It must be in the operator's namespace.
// Deleting it ends its contracts and erases its accounts.
//
// +kubebuilder:object:root=true
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name="Phase",type=string,JSONPath=".status.phase"
// +kubebuilder:printcolumn:name="Message",type=string,JSONPath=".status.message"
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=".metadata.creationTimestamp"
// +kubebuilder:validation:XValidation:rule="self.metadata.name.size() <= 30 && self.metadata.name.matches('^[a-z0-9]+(-[a-z0-9]+)*$')",message="a market's name is at most 30 lowercase letters and digits, with single dashes between them"
type MarketNetwork struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	// +kubebuilder:default={}
	// +optional
	Spec MarketNetworkSpec `json:"spec"`
	// +optional
	Status MarketNetworkStatus `json:"status,omitzero"`
}

// MarketNetworkList is a list of local markets.
//
// +kubebuilder:object:root=true
type MarketNetworkList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []MarketNetwork `json:"items"`
}

// NetworkLabel carries, on an app's object, the name of the local market that made it and keeps its spec.
const NetworkLabel = Group + "/market-network"

// NetworkProfile is the one profile that a MarketNetwork can have.
const NetworkProfile = "market-network"

// MarketNetworkSpec is what is wanted of a local market.
type MarketNetworkSpec struct {
	// Profile must be market-network.
	// +kubebuilder:default=market-network
	// +kubebuilder:validation:MaxLength=64
	// +optional
	Profile string `json:"profile,omitempty"`
	// Suspend suspends every app and starts nothing new. State is kept, and contracts that exist go on.
	// +optional
	Suspend bool `json:"suspend,omitempty"`
	// Comms is passed to every app. Empty means Both.
	// +optional
	Comms Comms `json:"comms,omitempty"`
	// BindAddress is the one IPv4 address of this machine that the market listens on. It cannot change.
	// +kubebuilder:default="127.0.0.1"
	// +kubebuilder:validation:MaxLength=15
	// +kubebuilder:validation:XValidation:rule="isIP(self) && ip(self).family() == 4 && !ip(self).isUnspecified()",message="expected one IPv4 address of this machine"
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="a market's address cannot change"
	// +optional
	BindAddress string `json:"bindAddress,omitempty"`
	// Apps are the market's parties, each with an account. Their settings are those of their kinds.
	// +kubebuilder:validation:MaxItems=32
	// +listType=map
	// +listMapKey=name
	// +optional
	Apps []NetworkApp `json:"apps,omitempty"`
}

// AppKind is the kind of object that a local market makes for an app.
//
// +kubebuilder:validation:Enum=MarketBidder;MarketRequester;Gateway
type AppKind string

// The kinds of app.
const (
	KindBidder    AppKind = "MarketBidder"
	KindRequester AppKind = "MarketRequester"
	KindGateway   AppKind = "Gateway"
)

// NetworkApp is a bidder, a requester or a gateway of a local market. Its settings are those of its kind.
//
// +kubebuilder:validation:XValidation:rule="!(self.name in ['plc', 'relay', 'alice', 'bob', 'dispatcher'])",message="plc, relay, alice, bob and dispatcher are the services' names: choose another"
// +kubebuilder:validation:XValidation:rule="!has(self.options) && !has(self.quota) || self.kind == 'Gateway'",message="only a Gateway has options and quota"
// +kubebuilder:validation:XValidation:rule="!has(self.sell) || self.kind == 'MarketBidder'",message="only a MarketBidder has sell"
type NetworkApp struct {
	// Name is up to 30 lowercase letters, digits and single dashes.
	// +kubebuilder:validation:MaxLength=30
	// +kubebuilder:validation:Pattern=`^[a-z0-9]+(-[a-z0-9]+)*$`
	Name string  `json:"name"`
	Kind AppKind `json:"kind"`
	// Policy says whom the app trades with or, for a Gateway, whom it admits.
	// +kubebuilder:validation:MaxLength=64
	// +optional
	Policy string `json:"policy,omitempty"`
	// +kubebuilder:validation:MaxProperties=8
	// +optional
	PolicyArgs map[string]string `json:"policyArgs,omitempty"`
	// Endpoint replaces the origin that the market gives the app.
	// +optional
	Endpoint MarketEndpoint `json:"endpoint,omitzero"`
	// +optional
	Sell Sale `json:"sell,omitzero"`

	// +kubebuilder:validation:MaxProperties=16
	// +optional
	Options map[string]string `json:"options,omitempty"`

	// +optional
	Quota GatewayQuota `json:"quota,omitzero"`
	// +optional
	Suspend bool `json:"suspend,omitempty"`
	// +optional
	Stopped bool `json:"stopped,omitempty"`
}

// NetworkPhase sums up the state of a local market.
//
// +kubebuilder:validation:Enum=Pending;Ready;Suspended;Failed;Deleting
type NetworkPhase string

// The phases of a local market. One that is Failed keeps trying.
const (
	NetworkPending   NetworkPhase = "Pending"
	NetworkReady     NetworkPhase = "Ready"
	NetworkSuspended NetworkPhase = "Suspended"
	NetworkFailed    NetworkPhase = "Failed"
	NetworkDeleting  NetworkPhase = "Deleting"
)

// The conditions of a local market. It is Ready when all four hold.
const (
	ConditionServicesReady   = "ServicesReady"
	ConditionOneStore        = "OneStore"
	ConditionChildrenApplied = "ChildrenApplied"
	ConditionVerifierPassed  = "VerifierPassed"
)

// MarketNetworkStatus is what was observed of a local market.
type MarketNetworkStatus struct {
	// +optional
	Phase NetworkPhase `json:"phase,omitempty"`
	// +optional
	Message string `json:"message,omitempty"`
	// +optional
	ObservedGeneration int64 `json:"observedGeneration,omitempty"`
	// InstanceID names the market's database and secrets.
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{16}$`
	// +optional
	InstanceID string `json:"instanceId,omitempty"`
	// Port is where every service and app of the market is served. It never changes.
	// +optional
	Port int32 `json:"port,omitempty"`
	// Network is what apps are given. It is set once the services have run.
	// +optional
	Network MarketAccess `json:"network,omitzero"`
	// +optional
	BidderPDSURL string `json:"bidderPdsUrl,omitempty"`
	// +listType=atomic
	// +optional
	Components []NetworkComponent `json:"components,omitempty"`
	// Apps also lists those that are still being removed.
	// +listType=atomic
	// +optional
	Apps []NetworkAppStatus `json:"apps,omitempty"`
	// +listType=map
	// +listMapKey=type
	// +optional
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// NetworkComponent is one service of a local market.
type NetworkComponent struct {
	Name string `json:"name"`
	URL  string `json:"url"`
	// Problem says why its last probe failed.
	// +optional
	Problem string `json:"problem,omitempty"`
}

// NetworkAppStatus is what was observed of one app.
type NetworkAppStatus struct {
	Name string  `json:"name"`
	Kind AppKind `json:"kind"`
	// Namespace holds the app's object, and a requester's contracts.
	Namespace string `json:"namespace"`
	// +optional
	Phase AppPhase `json:"phase,omitempty"`
	// +optional
	Message string `json:"message,omitempty"`
	// +optional
	DID string `json:"did,omitempty"`
}

// Link describes a machine's end of its links.
//
// +kubebuilder:object:generate=false
type Link struct {
	// Key goes into links.peers on a machine that is to be this one's relay.
	Key string `json:"key"`
	// Ticket goes into links.relay on a machine that is to use this one as its relay.
	Ticket string `json:"ticket"`
	// Addresses are those in the ticket. Each takes TCP and UDP.
	Addresses []string `json:"addresses"`
	// Relay says whether the relay in links.relay can be reached, if that is set.
	Relay *Check `json:"relay,omitempty"`
}
