package api

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// MarketNetwork is a whole private market on this machine, with its apps. Other machines can be invited to it. It must be in the operator's namespace.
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

// JoinedLabel carries, on the object that `berth market join` made, the name of the other machine's market.
const JoinedLabel = Group + "/joined-market"

// InvitedAnnotation carries, on that object, when its invitation was issued.
const InvitedAnnotation = Group + "/invited-at"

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
	// BindAddress is the IPv4 address at which this machine's own apps reach the market. It cannot change.
	// +kubebuilder:default="127.0.0.1"
	// +kubebuilder:validation:MaxLength=15
	// +kubebuilder:validation:XValidation:rule="isIP(self) && ip(self).family() == 4 && !ip(self).isUnspecified()",message="expected one IPv4 address of this machine"
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="a market's address cannot change"
	// +optional
	BindAddress string `json:"bindAddress,omitempty"`
	// Ingress lets other machines reach the market. It can be set, changed and removed at any time, and every account keeps its DID.
	// +optional
	Ingress NetworkIngress `json:"ingress,omitzero"`
	// Listeners are further ports that serve some or all of the market's names, with certificates from its own authority.
	// +kubebuilder:validation:MaxItems=8
	// +listType=map
	// +listMapKey=name
	// +optional
	Listeners []NetworkListener `json:"listeners,omitempty"`
	// Overrides are JSON merge patches by the name of a component. That of an app patches the spec of its object. That of plc, relay, alice,
	// bob or dispatcher sets callsPerSecond, loginsPerMinute and openCalls, which bound each address of another machine.
	// +kubebuilder:validation:MaxProperties=40
	// +optional
	Overrides map[string]runtime.RawExtension `json:"overrides,omitempty"`
	// Apps are the market's parties, each with an account. Their settings are those of their kinds.
	// +kubebuilder:validation:MaxItems=32
	// +listType=map
	// +listMapKey=name
	// +optional
	Apps []NetworkApp `json:"apps,omitempty"`
}

// NetworkIngress says how other machines reach a local market. It has an address, a URL or both.
//
// +kubebuilder:validation:XValidation:rule="has(self.url) || !has(self.certFile) && !has(self.keyFile) && !has(self.acmeDirectory) && !has(self.caFile)",message="certificates are for a url: give one"
type NetworkIngress struct {
	// Address is the IPv4 address of this machine that the others dial, so that they need no DNS. Without a URL, the market keeps its names and its port.
	// +kubebuilder:validation:MaxLength=15
	// +kubebuilder:validation:XValidation:rule="isIP(self) && ip(self).family() == 4 && !ip(self).isUnspecified() && !ip(self).isLoopback()",message="expected an IPv4 address of this machine that other machines reach"
	// +optional
	Address string `json:"address,omitempty"`
	// URL is an origin such as https://market.example.org. Each service and app is then one label below it, as in alice.market.example.org.
	// The market listens on the URL's port, at Address or else at every address.
	// +kubebuilder:validation:MaxLength=200
	// +kubebuilder:validation:Pattern=`^https://([a-z0-9-]{1,63}\.)+[a-z][a-z0-9-]*(:[1-9][0-9]{0,4})?/?$`
	// +optional
	URL string `json:"url,omitempty"`
	// CertFile holds a certificate for the names below the URL, in PEM. Without it or ACMEDirectory, the market's own authority gives one.
	// +optional
	CertFile string `json:"certFile,omitempty"`
	// KeyFile holds its key.
	// +optional
	KeyFile string `json:"keyFile,omitempty"`
	// ACMEDirectory is the certificate authority to ask for each name. Naming one accepts its terms of service.
	// +optional
	ACMEDirectory string `json:"acmeDirectory,omitempty"`
	// CAFile holds the authority of those certificates, if systems do not trust it already. Apps, guests and invitations get it.
	// +optional
	CAFile string `json:"caFile,omitempty"`
}

// NetworkListener is a port of a local market.
//
// +kubebuilder:validation:XValidation:rule="!(self.name in ['market', 'ingress'])",message="market and ingress are the names of the built-in listeners: choose another"
type NetworkListener struct {
	// +kubebuilder:validation:MaxLength=30
	// +kubebuilder:validation:Pattern=`^[a-z0-9]+(-[a-z0-9]+)*$`
	Name string `json:"name"`
	// Listen is a HOST:PORT. Without the host, it means every address.
	// +kubebuilder:validation:MaxLength=64
	Listen string `json:"listen"`
	// Components are the services and apps that it serves. Empty means all.
	// +kubebuilder:validation:MaxItems=40
	// +listType=atomic
	// +optional
	Components []string `json:"components,omitempty"`
}

// AppKind is the kind of object that a local market makes for an app.
//
// +kubebuilder:validation:Enum=MarketBidder;MarketRequester;Gateway;SshGateway
type AppKind string

// The kinds of app.
const (
	KindBidder     AppKind = "MarketBidder"
	KindRequester  AppKind = "MarketRequester"
	KindGateway    AppKind = "Gateway"
	KindSSHGateway AppKind = "SshGateway"
)

// NetworkApp is a bidder, a requester, a gateway or an SSH gateway of a local market. Its settings are those of its kind.
//
// +kubebuilder:validation:XValidation:rule="!(self.name in ['plc', 'relay', 'alice', 'bob', 'dispatcher'])",message="plc, relay, alice, bob and dispatcher are the services' names: choose another"
// +kubebuilder:validation:XValidation:rule="!has(self.options) && !has(self.quota) || self.kind == 'Gateway'",message="only a Gateway has options and quota"
// +kubebuilder:validation:XValidation:rule="!has(self.sell) || self.kind == 'MarketBidder'",message="only a MarketBidder has sell"
// +kubebuilder:validation:XValidation:rule="has(self.ssh) == (self.kind == 'SshGateway')",message="an SshGateway, and no other kind, has ssh, with the name of its gateway"
// +kubebuilder:validation:XValidation:rule="self.kind != 'SshGateway' || !has(self.policy) && !has(self.policyArgs) && !has(self.endpoint)",message="an SshGateway has its gateway's policy, and no endpoint"
// +kubebuilder:validation:XValidation:rule="!has(self.remote) || !self.remote || self.kind in ['MarketBidder', 'MarketRequester'] && !has(self.policy) && !has(self.policyArgs) && !has(self.endpoint) && !has(self.sell) && !has(self.suspend) && !has(self.stopped)",message="a remote app is a MarketBidder or a MarketRequester, whose settings are on its own machine"
type NetworkApp struct {
	// Name is up to 30 lowercase letters, digits and single dashes.
	// +kubebuilder:validation:MaxLength=30
	// +kubebuilder:validation:Pattern=`^[a-z0-9]+(-[a-z0-9]+)*$`
	Name string  `json:"name"`
	Kind AppKind `json:"kind"`
	// Remote makes it an account for an app on another machine, which `berth market invite` gives a password. No object is made here.
	// +optional
	Remote bool `json:"remote,omitempty"`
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
	SSH NetworkSSH `json:"ssh,omitzero"`
	// +optional
	Suspend bool `json:"suspend,omitempty"`
	// +optional
	Stopped bool `json:"stopped,omitempty"`
}

// NetworkSSH has the settings of an SshGateway that is a local market's app.
type NetworkSSH struct {
	// Gateway is the name of the app, a Gateway, whose account rents the VMs.
	// +kubebuilder:validation:MaxLength=30
	// +kubebuilder:validation:Pattern=`^[a-z0-9]+(-[a-z0-9]+)*$`
	Gateway string `json:"gateway"`
	// Listen is a HOST:PORT. Empty means port 2222 of the market's bindAddress.
	// +kubebuilder:validation:MaxLength=64
	// +optional
	Listen string `json:"listen,omitempty"`
	// AuthorizedKeys may log in as the app's own account, APP.alice.test.
	// +kubebuilder:validation:MaxItems=64
	// +kubebuilder:validation:items:MaxLength=4096
	// +listType=atomic
	// +optional
	AuthorizedKeys []string `json:"authorizedKeys,omitempty"`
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

// A local market with an ingress also has a condition for each PDS. It is true while the PDS answers there.
const (
	ConditionAliceIngressReady = "AliceIngressReady"
	ConditionBobIngressReady   = "BobIngressReady"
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
	// Listeners are the market's own port, that of its ingress, and those of the spec.
	// +listType=atomic
	// +optional
	Listeners []NetworkListenerStatus `json:"listeners,omitempty"`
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

// NetworkListenerStatus is what was observed of one port.
type NetworkListenerStatus struct {
	Name   string `json:"name"`
	Listen string `json:"listen"`
	// Problem says why it is not open, or why one of its names has no certificate.
	// +optional
	Problem string `json:"problem,omitempty"`
}

// NetworkAppStatus is what was observed of one app.
type NetworkAppStatus struct {
	Name string  `json:"name"`
	Kind AppKind `json:"kind"`
	// Namespace holds the app's object, and a requester's contracts. An SshGateway is in that of its gateway.
	Namespace string `json:"namespace"`
	// Remote is true for an app on another machine. It is Ready while that machine is connected.
	// +optional
	Remote bool `json:"remote,omitempty"`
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
