package api

import (
	"cmp"
	"fmt"
	"math"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// Gateway lets accounts manage clusters of their own, by XRPC, in a browser and from the command line.
// Deleting it deletes those clusters.
//
// +kubebuilder:object:root=true
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name="Phase",type=string,JSONPath=".status.phase"
// +kubebuilder:printcolumn:name="Profile",type=string,JSONPath=".spec.profile"
// +kubebuilder:printcolumn:name="URL",type=string,JSONPath=".status.endpoint"
// +kubebuilder:printcolumn:name="Message",type=string,JSONPath=".status.message"
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=".metadata.creationTimestamp"
// +kubebuilder:validation:XValidation:rule="self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?$')",message="a gateway's name is at most 40 lowercase letters, digits and dashes, and starts and ends with a letter or digit"
type Gateway struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Spec GatewaySpec `json:"spec"`
	// +optional
	Status GatewayStatus `json:"status,omitzero"`
}

// GatewayList is a list of gateways.
//
// +kubebuilder:object:root=true
type GatewayList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []Gateway `json:"items"`
}

// A gateway has one of these profiles, or NetworkProfile.
const (
	ProfileProd      = "prod"
	ProfileRequester = "requester"
)

const (
	// GatewayLabel carries a gateway's UID on the requesters that it made.
	GatewayLabel = Group + "/gateway"
	// TokenLabel carries, on a cluster, the id of the token that made it.
	TokenLabel = Group + "/token"
)

// GatewaySpec is what is wanted of a gateway.
type GatewaySpec struct {
	// Profile is prod, market-network or requester.
	// +kubebuilder:default=prod
	// +kubebuilder:validation:MaxLength=64
	// +optional
	Profile string `json:"profile,omitempty"`
	// Suspend stops new clusters and new rentals. What exists goes on, and can be stopped and deleted.
	// +optional
	Suspend bool `json:"suspend,omitempty"`
	// Stopped shuts the gateway down and keeps its state. It shows Pending.
	// +optional
	Stopped bool `json:"stopped,omitempty"`
	// Network says where accounts and bidders are found.
	// +optional
	Network MarketAccess `json:"network,omitzero"`
	// Identity is an account of the gateway's own, whose requester rents for the operator's tokens. Without one the gateway is a did:web.
	// +optional
	Identity *MarketAccount `json:"identity,omitempty"`
	// Comms is passed to the requesters. Empty means XRPC, since a firehose would take a connection for each account.
	// +optional
	Comms Comms `json:"comms,omitempty"`
	// Ingress says how the gateway is reached. On a local market it may be left out.
	// +optional
	Ingress MarketEndpoint `json:"ingress,omitzero"`
	// +optional
	Admission Admission `json:"admission,omitzero"`
	// BidderDIDs are asked for every contract. The gateway's own account vouches for them.
	// +kubebuilder:validation:MaxItems=64
	// +listType=atomic
	// +optional
	BidderDIDs []string `json:"bidderDids,omitempty"`
	// Options are node-policy and node-policy-args (JSON), which replace the appliance's nodes.policy; node-download-base, which replaces
	// nodes.downloads.base; and downloads-dir, which has the agent as x86_64/berth and aarch64/berth.
	// +kubebuilder:validation:MaxProperties=16
	// +optional
	Options map[string]string `json:"options,omitempty"`
	// +optional
	Quota GatewayQuota `json:"quota,omitzero"`
	// Overrides are JSON merge patches for the specs of the components requester, accountRequesters and clusters. That of clusters applies
	// when one is made.
	// +kubebuilder:validation:MaxProperties=16
	// +optional
	Overrides map[string]runtime.RawExtension `json:"overrides,omitempty"`
	// +optional
	ClusterProvider ClusterProvider `json:"clusterProvider,omitzero"`
	// RequesterRef names the MarketRequester whose account rents the nodes, in the profile requester.
	// +optional
	RequesterRef *ObjectRef `json:"requesterRef,omitempty"`
}

// Admission says which accounts may have clusters.
type Admission struct {
	// Operator is the DID whose vouches the policy consults. Empty means the gateway's own account.
	// +kubebuilder:validation:MaxLength=155
	// +optional
	Operator string `json:"operator,omitempty"`
	// Policy is tangled-vouch, which is the default, only-me, mutuals or open.
	// +kubebuilder:validation:MaxLength=64
	// +optional
	Policy string `json:"policy,omitempty"`
	// Accounts are admitted whatever the policy says.
	// +kubebuilder:validation:MaxItems=1024
	// +kubebuilder:validation:items:MaxLength=155
	// +listType=atomic
	// +optional
	Accounts []string `json:"accounts,omitempty"`
}

// ObjectRef names an object. The gateway validates it, and not the schema, so that its status can say what is wrong.
type ObjectRef struct {
	// +optional
	Kind string `json:"kind,omitempty"`
	// +optional
	Namespace string `json:"namespace,omitempty"`
	// +optional
	Name string `json:"name,omitempty"`
}

// GatewayRef names a Gateway.
type GatewayRef struct {
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=253
	Namespace string `json:"namespace"`
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=253
	Name string `json:"name"`
}

// ClusterProvider is how the gateway's clusters scale. What is left out is the appliance's setting.
type ClusterProvider struct {
	// ScaleHold replaces the appliance's nodes.hold. It is a duration of at least 1s.
	// +kubebuilder:validation:MaxLength=32
	// +optional
	ScaleHold string `json:"scaleHold,omitempty"`
	// ScaleMaxNodes replaces nodes.max.
	// +optional
	ScaleMaxNodes *int32 `json:"scaleMaxNodes,omitempty"`
	// ScalePodsPerNode replaces nodes.podsPerNode.
	// +optional
	ScalePodsPerNode *int32 `json:"scalePodsPerNode,omitempty"`
}

// Cap is an upper bound. Zero means the default, and -1 means no limit.
//
// +kubebuilder:validation:Minimum=-1
type Cap int64

// Or returns the bound that is in force.
func (c Cap) Or(usual int64) int64 {
	if c < 0 {
		return math.MaxInt64
	}
	return cmp.Or(int64(c), usual)
}

// GatewayQuota limits what a gateway's accounts may use.
type GatewayQuota struct {
	// Accounts is how many accounts may have signed in, each with its OAuth grant. The default is 1024.
	// +optional
	Accounts Cap `json:"accounts,omitempty"`
	// ClustersPerAccount is 5 by default.
	// +optional
	ClustersPerAccount Cap `json:"clustersPerAccount,omitempty"`
	// StoredBytesPerAccount bounds the objects in all of an account's clusters. The default is 1 GiB.
	// +optional
	StoredBytesPerAccount Cap `json:"storedBytesPerAccount,omitempty"`
	// VolumeBytesPerAccount bounds the sizes of the volumes in all of an account's clusters. The default is 50 GiB.
	// +optional
	VolumeBytesPerAccount Cap `json:"volumeBytesPerAccount,omitempty"`
	// LoadBalancerPortsPerAccount limits the appliance's ports that an account's Services have. The default is none.
	// +optional
	LoadBalancerPortsPerAccount Cap `json:"loadBalancerPortsPerAccount,omitempty"`
	// ClaimsPerCluster limits a cluster's NodeClaims. The default is 64.
	// +optional
	ClaimsPerCluster Cap `json:"claimsPerCluster,omitempty"`
	// Contracts limits the open contracts of all the gateway's requesters. The default is 1024.
	// +optional
	Contracts Cap `json:"contracts,omitempty"`
	// ContractsPerRequester limits one requester's open contracts. The default is 64.
	// +optional
	ContractsPerRequester Cap `json:"contractsPerRequester,omitempty"`
}

// GatewayPhase sums up the state of a Gateway or an SshGateway.
//
// +kubebuilder:validation:Enum=Pending;Provisioning;Ready;Suspended;Deleting;Failed
type GatewayPhase string

// The phases of a gateway. Provisioning ends by itself, and Failed needs a change of the spec.
const (
	GatewayPending      GatewayPhase = "Pending"
	GatewayProvisioning GatewayPhase = "Provisioning"
	GatewayReady        GatewayPhase = "Ready"
	GatewaySuspended    GatewayPhase = "Suspended"
	GatewayDeleting     GatewayPhase = "Deleting"
	GatewayFailed       GatewayPhase = "Failed"
)

// GatewayStatus is what was observed of a Gateway or an SshGateway.
type GatewayStatus struct {
	// +optional
	Phase GatewayPhase `json:"phase,omitempty"`
	// +optional
	Message string `json:"message,omitempty"`
	// ObservedGeneration is the generation of the spec that the phase is about.
	// +optional
	ObservedGeneration int64 `json:"observedGeneration,omitempty"`
	// DID is an audience for service tokens.
	// +optional
	DID string `json:"did,omitempty"`
	// Endpoint is the origin of the API and the console.
	// +optional
	Endpoint string `json:"endpoint,omitempty"`
	// +listType=atomic
	// +optional
	Components []GatewayComponent `json:"components,omitempty"`
	// +listType=atomic
	// +optional
	Listeners []Listener `json:"listeners,omitempty"`
	// Usage has a row for each quota. For one that is per account, cluster or requester, it shows the one that is nearest to its limit.
	// +listType=atomic
	// +optional
	Usage []QuotaUsage `json:"usage,omitempty"`
	// +listType=map
	// +listMapKey=type
	// +optional
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// Report sets the phase and the condition Ready, as of a generation of the spec.
func (s *GatewayStatus) Report(generation int64, phase GatewayPhase, message string) {
	s.Phase, s.Message, s.ObservedGeneration = phase, fmt.Sprintf("%.2000s", message), generation
	ready := metav1.Condition{Type: ConditionReady, Status: metav1.ConditionFalse, Reason: string(phase), Message: s.Message, ObservedGeneration: generation}
	if phase == GatewayReady {
		ready.Status = metav1.ConditionTrue
	}
	meta.SetStatusCondition(&s.Conditions, ready)
}

// GatewayComponent is one part of a gateway.
type GatewayComponent struct {
	Name  string `json:"name"`
	Ready bool   `json:"ready"`
	// +optional
	Message string `json:"message,omitempty"`
}

// Listener is one address at which a gateway takes connections.
type Listener struct {
	Name string `json:"name"`
	URL  string `json:"url"`
	// HostKey is an SSH listener's host key, as its type and its base64.
	// +optional
	HostKey string `json:"hostKey,omitempty"`
}

// QuotaUsage is how much of a quota is taken.
type QuotaUsage struct {
	Name string `json:"name"`
	Used int64  `json:"used"`
	// Limit is -1 if there is none.
	Limit int64 `json:"limit"`
}
