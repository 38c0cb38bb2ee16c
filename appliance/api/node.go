package api

import (
	"cmp"
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// MaxClaims is how many claims one cluster may have.
const MaxClaims = 64

// MaxLocalNodes is how many nodes one cluster may have on the host. Their addresses come from its subnet.
const MaxLocalNodes = 5

// NodeClaim asks for one worker node, which gets the claim's name. Deleting it releases the node.
//
// +kubebuilder:object:root=true
// +kubebuilder:subresource:status
// +kubebuilder:selectablefield:JSONPath=".spec.clusterRef.name"
// +kubebuilder:printcolumn:name="Cluster",type=string,JSONPath=".spec.clusterRef.name"
// +kubebuilder:printcolumn:name="Phase",type=string,JSONPath=".status.phase"
// +kubebuilder:printcolumn:name="Bidder",type=string,JSONPath=".status.contract.winner"
// +kubebuilder:printcolumn:name="Message",type=string,JSONPath=".status.message",priority=1
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=".metadata.creationTimestamp"
// +kubebuilder:validation:XValidation:rule="self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')",message="a node's name is at most 63 lowercase letters, digits and dashes, and starts and ends with a letter or digit"
type NodeClaim struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Spec NodeClaimSpec `json:"spec"`
	// +optional
	Status NodeClaimStatus `json:"status,omitzero"`
}

// NodeClaimList is a list of claims.
//
// +kubebuilder:object:root=true
type NodeClaimList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []NodeClaim `json:"items"`
}

// ClusterRef names a cluster in the same namespace.
type ClusterRef struct {
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=63
	Name string `json:"name"`
}

// NodeClaimSpec is the node that is wanted.
//
// +kubebuilder:validation:XValidation:rule="(has(self.ownMachine) && self.ownMachine) == (has(oldSelf.ownMachine) && oldSelf.ownMachine)",message="ownMachine cannot change"
type NodeClaimSpec struct {
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="a claim's cluster cannot change"
	ClusterRef ClusterRef `json:"clusterRef"`
	// OwnerDID is the account that owns the cluster.
	// +kubebuilder:validation:MaxLength=155
	// +optional
	OwnerDID string `json:"ownerDid,omitempty"`
	// Size is the size of the node's VM. What is left out is the appliance's default.
	// +optional
	Size NodeSize `json:"size,omitzero"`
	// DenyBidderDIDs are bidders whose bids are not taken, besides those whose guests have recently failed this cluster.
	// +kubebuilder:validation:MaxItems=128
	// +listType=atomic
	// +optional
	DenyBidderDIDs []string `json:"denyBidderDids,omitempty"`
	// AdoptJoinedNode takes over a node that joined under a claim which is gone. Nothing is rented.
	// +optional
	AdoptJoinedNode bool `json:"adoptJoinedNode,omitempty"`
	// OwnMachine marks the claim of a machine that joins by token. Nothing is rented, and the autoscaler never releases it.
	// +optional
	OwnMachine bool `json:"ownMachine,omitempty"`
	// Local is the number of a node that the daemon runs on the host, which counts as an own machine. The cluster's spec.nodes.local makes these.
	// +optional
	Local int32 `json:"local,omitempty"`
}

// NodeSize is the size of a node's VM.
type NodeSize struct {
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=4096
	// +optional
	CPUs int64 `json:"cpus,omitempty"`
	// +kubebuilder:validation:Minimum=512
	// +kubebuilder:validation:Maximum=999999999
	// +optional
	MemoryMiB int64 `json:"memoryMiB,omitempty"`
	// +kubebuilder:validation:Minimum=1024
	// +kubebuilder:validation:Maximum=999999999
	// +optional
	DiskMiB int64 `json:"diskMiB,omitempty"`
}

// ClaimPhase sums up a claim's state.
//
// +kubebuilder:validation:Enum=Pending;Bidding;Adopting;Provisioning;Joining;Running;Failed;Lost;Released
type ClaimPhase string

// The phases of a claim.
const (
	ClaimPending      ClaimPhase = "Pending"
	ClaimBidding      ClaimPhase = "Bidding"
	ClaimAdopting     ClaimPhase = "Adopting"
	ClaimProvisioning ClaimPhase = "Provisioning"
	ClaimJoining      ClaimPhase = "Joining"
	ClaimRunning      ClaimPhase = "Running"
	ClaimFailed       ClaimPhase = "Failed"
	ClaimLost         ClaimPhase = "Lost"
	ClaimReleased     ClaimPhase = "Released"
)

// Ended reports whether the phase is a last one.
func (p ClaimPhase) Ended() bool { return p == ClaimFailed || p == ClaimLost || p == ClaimReleased }

// Drain says why a node is being emptied.
//
// +kubebuilder:validation:Enum=ScaleIn;Expiry;Upgrade;Sleep
type Drain string

// The reasons for a drain.
const (
	DrainScaleIn Drain = "ScaleIn"
	DrainExpiry  Drain = "Expiry"
	DrainUpgrade Drain = "Upgrade"
	DrainSleep   Drain = "Sleep"
)

// NodeClaimStatus is what was observed of a claim.
type NodeClaimStatus struct {
	// +optional
	Phase ClaimPhase `json:"phase,omitempty"`
	// Message names the step that the claim is at, or why it ended.
	// +optional
	Message string `json:"message,omitempty"`
	// Instance is the cluster's instance id. A cluster that is created again under the same name takes over no claim.
	// +optional
	Instance string `json:"instance,omitempty"`
	// +optional
	Infra Infra `json:"infra,omitzero"`
	// Contract is a copy of the ComputeContract's status.contract.
	// +optional
	Contract Contract `json:"contract,omitzero"`
	// FQDN is the address that the guest reported.
	// +optional
	FQDN string `json:"fqdn,omitempty"`
	// Grant is the workload identity that may join as this node.
	// +optional
	Grant Grant `json:"grant,omitzero"`
	// PodRange holds the node's pods. Its first address is the node's own.
	// +optional
	PodRange string `json:"podRange,omitempty"`
	// JoinedAt is when the cluster first heard from the node's kubelet.
	// +optional
	JoinedAt *metav1.Time `json:"joinedAt,omitempty"`
	// ReadyAt is when the node first took pods.
	// +optional
	ReadyAt *metav1.Time `json:"readyAt,omitempty"`
	// ExpiresAt is when the contract ends, or the join token while it is unused.
	// +optional
	ExpiresAt *metav1.Time `json:"expiresAt,omitempty"`
	// +optional
	EndedAt *metav1.Time `json:"endedAt,omitempty"`
	// Ready is true while the node takes pods, which it does only once its DNS answers.
	// +optional
	Ready bool `json:"ready,omitempty"`
	// LinkUp is true while logs, exec and webhooks can reach the node.
	// +optional
	LinkUp bool `json:"linkUp,omitempty"`
	// +optional
	Draining Drain `json:"draining,omitempty"`
	// Volumes are those whose only copy is on the node, up to 100, as the cluster last showed them.
	// +listType=atomic
	// +optional
	Volumes []NodeVolume `json:"volumes,omitempty"`
	// VolumeCount counts them all.
	// +optional
	VolumeCount int32 `json:"volumeCount,omitempty"`
	// ReplacedAt is set while a rented node that is not ready is kept only for its volumes. The autoscaler does not count it.
	// +optional
	ReplacedAt *metav1.Time `json:"replacedAt,omitempty"`
	// Warning is what the cluster's owner should know about the node.
	// +optional
	Warning string `json:"warning,omitempty"`
}

// NodeVolume is a PersistentVolume on a node's own disk.
type NodeVolume struct {
	Name string `json:"name"`
	// Claim is the PersistentVolumeClaim that it is or was bound to, as namespace/name.
	// +optional
	Claim string `json:"claim,omitempty"`
}

// Phase returns the claim's phase, also before its first status is written.
func (c *NodeClaim) Phase() ClaimPhase { return cmp.Or(c.Status.Phase, ClaimPending) }

// Live reports whether the claim has neither ended nor been deleted.
func (c *NodeClaim) Live() bool { return c.DeletionTimestamp == nil && !c.Status.Phase.Ended() }

// HoldsVolumes reports whether releasing the node would destroy a volume. An own machine keeps its disk.
func (c *NodeClaim) HoldsVolumes() bool {
	return c.Live() && !c.Spec.OwnMachine && c.Status.VolumeCount > 0
}

// RentedVolumes sums up the volumes that go with some rented nodes.
type RentedVolumes struct {
	// Names are the first 16, each like "default/data on node NAME".
	// +listType=atomic
	// +optional
	Names []string `json:"names,omitempty"`
	// Count counts them all.
	// +optional
	Count int32 `json:"count,omitempty"`
}

const maxVolumeNames = 16

// Add counts the volumes that releasing a node would destroy.
func (r *RentedVolumes) Add(claim *NodeClaim) {
	if !claim.HoldsVolumes() {
		return
	}
	r.Count += claim.Status.VolumeCount
	for _, v := range claim.Status.Volumes {
		if len(r.Names) < maxVolumeNames {
			r.Names = append(r.Names, cmp.Or(v.Claim, v.Name)+" on node "+claim.Name)
		}
	}
}

// String lists them for a person.
func (r RentedVolumes) String() string {
	list := strings.Join(r.Names, ", ")
	if more := int(r.Count) - len(r.Names); more > 0 {
		return strings.TrimPrefix(fmt.Sprintf("%s and %d more", list, more), " and ")
	}
	return list
}

// The labels of a node's contract.
const (
	// GroupLabel is the same on all contracts of one cluster. Deleting them by it releases the group.
	GroupLabel = Group + "/node-group"
	EntryLabel = Group + "/node-entry"
)

// Infra places a claim among its cluster's contracts.
type Infra struct {
	Group string `json:"group"`
	Entry string `json:"entry"`
	// +optional
	State EntryState `json:"state,omitempty"`
	// Contract names the ComputeContract, which is in its requester's namespace.
	// +optional
	Contract string `json:"contract,omitempty"`
	// +optional
	Requester RequesterRef `json:"requester,omitzero"`
}

// EntryState says what a claim wants of the market.
//
// +kubebuilder:validation:Enum=Staged;Requested;Released
type EntryState string

// The states of an entry.
const (
	EntryStaged    EntryState = "Staged"
	EntryRequested EntryState = "Requested"
	EntryReleased  EntryState = "Released"
)

// RequesterRef names a MarketRequester.
type RequesterRef struct {
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=253
	Namespace string `json:"namespace"`
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=253
	Name string `json:"name"`
}

// NodeSettings say how a cluster gets nodes. What is left out is the appliance's setting.
type NodeSettings struct {
	// Local is how many nodes run on the host itself. The cluster's admin is then root on the host.
	// +kubebuilder:validation:Minimum=0
	// +kubebuilder:validation:Maximum=5
	// +optional
	Local int32 `json:"local,omitempty"`
	// Min is how many nodes the cluster keeps without demand.
	// +kubebuilder:validation:Minimum=0
	// +kubebuilder:validation:Maximum=32
	// +optional
	Min int32 `json:"min,omitempty"`
	// Max is the most nodes that the cluster has. If min is higher, that counts.
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=32
	// +optional
	Max *int32 `json:"max,omitempty"`
	// PodsPerNode is the number of pods for which one node is rented.
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=110
	// +optional
	PodsPerNode *int32 `json:"podsPerNode,omitempty"`
	// Hold is how long a node is kept when it is not needed.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="duration(self) >= duration('1s')",message="expected a duration of at least 1s, such as 2m"
	// +optional
	Hold *metav1.Duration `json:"hold,omitempty"`
	// Requester rents the nodes. Without it, a cluster that the operator made uses the appliance's own.
	// +optional
	Requester RequesterRef `json:"requester,omitzero"`
}

// Floor returns how many nodes a cluster that is awake has at the least.
func (n NodeSettings) Floor() int32 { return max(n.Min, n.Local) }

// ClusterNodes sums up a cluster's nodes.
type ClusterNodes struct {
	// Demand counts the pods that need a node.
	// +optional
	Demand int32 `json:"demand,omitempty"`
	// Pending counts the pods that have no node yet.
	// +optional
	Pending int32 `json:"pending,omitempty"`
	// Target counts the nodes that are wanted for them.
	// +optional
	Target int32 `json:"target,omitempty"`
	// Claims counts all claims.
	// +optional
	Claims int32 `json:"claims,omitempty"`
	// Joined counts the claims of own machines, without the local nodes.
	// +optional
	Joined int32 `json:"joined,omitempty"`
	// Ready counts the nodes that take pods.
	// +optional
	Ready int32 `json:"ready,omitempty"`
	// RentedVolumes are the volumes whose only copy is on a rented node.
	// +optional
	RentedVolumes RentedVolumes `json:"rentedVolumes,omitzero"`
	// Warnings collects the warnings of the cluster's NodeClaims.
	// +listType=atomic
	// +optional
	Warnings []string `json:"warnings,omitempty"`
}

// The types of a cluster's conditions that concern its nodes.
const (
	// ConditionNodesProvisioned is false while pods wait for a node, and says why.
	ConditionNodesProvisioned     = "NodesProvisioned"
	ConditionNodeProvisionBackoff = "NodeProvisionBackoff"
	ConditionNodeLinksUp          = "NodeLinksUp"
)

// The reasons of the NodesProvisioned condition.
const (
	ReasonEnoughNodes       = "EnoughNodes"
	ReasonRenting           = "Renting"
	ReasonNoRequester       = "NoRequester"
	ReasonBackoff           = "Backoff"
	ReasonMaxNodes          = "MaxNodes"
	ReasonNoMatchingNode    = "NoMatchingNode"
	ReasonLocalNodeStarting = "LocalNodeStarting"
	ReasonLocalNodeFailed   = "LocalNodeFailed"
)

// ClusterLink says how nodes reach a cluster. The daemon keeps one for each cluster that has had a claim.
//
// +kubebuilder:object:root=true
// +kubebuilder:subresource:status
// +kubebuilder:selectablefield:JSONPath=".spec.clusterRef.name"
// +kubebuilder:printcolumn:name="Cluster",type=string,JSONPath=".spec.clusterRef.name"
// +kubebuilder:printcolumn:name="Phase",type=string,JSONPath=".status.phase"
// +kubebuilder:printcolumn:name="Message",type=string,JSONPath=".status.message"
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=".metadata.creationTimestamp"
type ClusterLink struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Spec ClusterLinkSpec `json:"spec"`
	// +optional
	Status ClusterLinkStatus `json:"status,omitzero"`
}

// ClusterLinkList is a list of links.
//
// +kubebuilder:object:root=true
type ClusterLinkList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []ClusterLink `json:"items"`
}

// ClusterLinkSpec says where a link leads.
type ClusterLinkSpec struct {
	ClusterRef ClusterRef `json:"clusterRef"`
	Service    string     `json:"service"`
	// TargetPort is the port of the cluster's API proxy.
	TargetPort int32 `json:"targetPort"`
}

// LinkPhase sums up a link's state.
//
// +kubebuilder:validation:Enum=Pending;Listening;Failed
type LinkPhase string

// The phases of a link.
const (
	LinkPending   LinkPhase = "Pending"
	LinkListening LinkPhase = "Listening"
	LinkFailed    LinkPhase = "Failed"
)

// ClusterLinkStatus is what was observed of a link.
type ClusterLinkStatus struct {
	// +optional
	Phase LinkPhase `json:"phase,omitempty"`
	// EndpointID is the ed25519 key that nodes dial.
	// +optional
	EndpointID string `json:"endpointId,omitempty"`
	// DID is the same key as a did:key.
	// +optional
	DID string `json:"did,omitempty"`
	// Ticket is the address that nodes dial. It is no secret, since it grants nothing.
	// +optional
	Ticket string `json:"ticket,omitempty"`
	// +optional
	Message string `json:"message,omitempty"`
}
