package api

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// ComputeContract is one rental on the market. Deleting it releases its guest first.
//
// +kubebuilder:object:root=true
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name="Phase",type=string,JSONPath=".status.phase"
// +kubebuilder:printcolumn:name="Bidder",type=string,JSONPath=".status.contract.winner"
// +kubebuilder:printcolumn:name="Message",type=string,JSONPath=".status.message",priority=1
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=".metadata.creationTimestamp"
// +kubebuilder:validation:XValidation:rule="self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,126}[a-z0-9])?$')",message="a contract's name is at most 128 lowercase letters, digits and dashes, and starts and ends with a letter or digit"
type ComputeContract struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Spec ComputeContractSpec `json:"spec"`
	// +optional
	Status ComputeContractStatus `json:"status,omitzero"`
}

// ComputeContractList is a list of contracts.
//
// +kubebuilder:object:root=true
type ComputeContractList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []ComputeContract `json:"items"`
}

// ComputeContractSpec is the VM that is wanted. A change does not reach a request that is published already.
type ComputeContractSpec struct {
	// Requester names the MarketRequester, in the same namespace, whose account rents.
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=253
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="a contract's requester cannot change"
	Requester string `json:"requester"`
	// VMName is the guest's role in its workload identity. Empty means the contract's name.
	// +kubebuilder:validation:Pattern=`^[a-zA-Z0-9][-a-zA-Z0-9._]{0,127}$`
	// +optional
	VMName string `json:"vmName,omitempty"`
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=4096
	// +kubebuilder:default=1
	// +optional
	CPUs int64 `json:"cpus,omitempty"`
	// Memory is a size such as 512M or 4G.
	// +kubebuilder:validation:Pattern=`^[1-9][0-9]{0,8}[KMGTkmgt]?[iI]?[bB]?$`
	// +kubebuilder:default="1G"
	// +optional
	Memory string `json:"memory,omitempty"`
	// Disk is a size such as 10G.
	// +kubebuilder:validation:Pattern=`^[1-9][0-9]{0,8}[KMGTkmgt]?[iI]?[bB]?$`
	// +kubebuilder:default="10G"
	// +optional
	Disk string `json:"disk,omitempty"`
	// UserData is a #cloud-config. It is published for anyone to read.
	// +kubebuilder:validation:MaxLength=65536
	// +optional
	UserData string `json:"userData,omitempty"`
	// SSHAuthorizedKeys may log in as root.
	// +kubebuilder:validation:MaxItems=16
	// +kubebuilder:validation:items:MaxLength=4096
	// +listType=atomic
	// +optional
	SSHAuthorizedKeys []string `json:"sshAuthorizedKeys,omitempty"`
	// ExpiresAt asks for an end other than the bidder's own, which is 24 hours at most.
	// +optional
	ExpiresAt *metav1.Time `json:"expiresAt,omitempty"`
	// BidderDIDs are asked beside the bidders that are found.
	// +kubebuilder:validation:MaxItems=64
	// +listType=atomic
	// +optional
	BidderDIDs []string `json:"bidderDids,omitempty"`
	// DenyBidderDIDs are bidders whose bids are not taken.
	// +kubebuilder:validation:MaxItems=256
	// +listType=atomic
	// +optional
	DenyBidderDIDs []string `json:"denyBidderDids,omitempty"`
	// Policy replaces the requester's own policy for this contract.
	// +kubebuilder:validation:Pattern=`^((bidder-|requester-)?(tangled-vouch|only-me|mutuals)|open|under-4-cpus|bid-payload)$`
	// +optional
	Policy string `json:"policy,omitempty"`
	// PolicyArgs are that policy's arguments.
	// +kubebuilder:validation:MaxProperties=8
	// +optional
	PolicyArgs map[string]string `json:"policyArgs,omitempty"`
	// BidTimeoutSec is how long requests are posted while no bid comes.
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=86400
	// +kubebuilder:default=1800
	// +optional
	BidTimeoutSec int64 `json:"bidTimeoutSec,omitempty"`
	// VMReadyTimeoutSec is how long after the receipt the guest may take to report, and then to fetch its secrets.
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=86400
	// +kubebuilder:default=120
	// +optional
	VMReadyTimeoutSec int64 `json:"vmReadyTimeoutSec,omitempty"`
	// Secrets says that the guest fetches the bundle that was stored for this contract.
	// +optional
	Secrets bool `json:"secrets,omitempty"`
	// OwnerDID is the account that the VM is rented for.
	// +kubebuilder:validation:MaxLength=155
	// +optional
	OwnerDID string `json:"ownerDid,omitempty"`
	// NodeJoin makes the guest a cluster's node. It then runs `berth node` in place of the link to its sshd.
	// +optional
	NodeJoin *NodeJoin `json:"nodeJoin,omitempty"`
	// Adopt is the at-uri of the receipt of a guest that the account has already rented. No request is published.
	// +kubebuilder:validation:MaxLength=1024
	// +kubebuilder:validation:Pattern=`^at://`
	// +optional
	Adopt string `json:"adopt,omitempty"`
	// Release ends the contract and keeps the object.
	// +optional
	Release bool `json:"release,omitempty"`
	// TTLSecondsAfterFinished is how long the object stays once it is Released or Failed.
	// +kubebuilder:validation:Minimum=0
	// +kubebuilder:validation:Maximum=315360000
	// +kubebuilder:default=691200
	// +optional
	TTLSecondsAfterFinished *int64 `json:"ttlSecondsAfterFinished,omitempty"`
}

// NodeJoin is the public part of what a guest needs to become a node.
type NodeJoin struct {
	ClusterRef ClusterRef `json:"clusterRef"`
	NodeAgent  Download   `json:"nodeAgent"`
	// Audience is that of the token with which the guest joins.
	// +kubebuilder:validation:MaxLength=1024
	// +optional
	Audience string `json:"audience,omitempty"`
}

// Download pins a program, which is at BASE/downloads/SHA256/NAME.
type Download struct {
	// Base is the origin to download from. Empty means the requester's origin.
	// +kubebuilder:validation:MaxLength=2048
	// +kubebuilder:validation:Pattern=`^https?://[-a-zA-Z0-9._~:/]+$`
	// +optional
	Base string `json:"base,omitempty"`
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{64}$`
	// +optional
	X8664 string `json:"x86_64,omitempty"`
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{64}$`
	// +optional
	AArch64 string `json:"aarch64,omitempty"`
}

// ContractPhase sums up a contract's state.
//
// +kubebuilder:validation:Enum=Pending;Requesting;Held;Releasing;Released;Failed
type ContractPhase string

// The phases of a contract.
const (
	ContractPending    ContractPhase = "Pending"
	ContractRequesting ContractPhase = "Requesting"
	ContractHeld       ContractPhase = "Held"
	ContractReleasing  ContractPhase = "Releasing"
	ContractReleased   ContractPhase = "Released"
	ContractFailed     ContractPhase = "Failed"
)

// Finished reports whether the phase is a last one.
func (p ContractPhase) Finished() bool { return p == ContractReleased || p == ContractFailed }

// The outcomes of a request.
const (
	OutcomeComplete       = "complete"
	OutcomeNoBids         = "no_bids"
	OutcomeBidsDenied     = "bids_denied"
	OutcomePolicyRejected = "policy_rejected"
	OutcomeReturned       = "returned"
	OutcomeReceiptInvalid = "receipt_invalid"
	OutcomeNetworkTimeout = "network_timeout"
)

// ComputeContractStatus is all that a requester needs to go on after a restart.
type ComputeContractStatus struct {
	// +optional
	Phase ContractPhase `json:"phase,omitempty"`
	// +optional
	Message string `json:"message,omitempty"`
	// Round is the request that is open.
	// +optional
	Round Round `json:"round,omitzero"`
	// Bids say what came of that request at each bidder. They are at most 20, and those that got furthest come first.
	// +listType=atomic
	// +optional
	Bids []Bid `json:"bids,omitempty"`
	// Chosen is the bid that was taken.
	// +optional
	Chosen Chosen `json:"chosen,omitzero"`
	// +optional
	Contract Contract `json:"contract,omitzero"`
	// Release is set once vm.delete is published.
	// +optional
	Release *Release `json:"release,omitempty"`
	// Grant is the workload identity that may fetch the secrets.
	// +optional
	Grant Grant `json:"grant,omitzero"`
	// +optional
	SecretsFetchedAt *metav1.Time `json:"secretsFetchedAt,omitempty"`
}

// Round is one of the requests that a contract posts until it has a receipt.
type Round struct {
	// Number counts from 1.
	Number int32 `json:"number"`
	// Key is the record key of the VM and of the RFP. It is stored before they are published.
	// +optional
	Key string `json:"key,omitempty"`
	// Refusals counts the accepts that bidders turned down, in all rounds.
	// +optional
	Refusals int32 `json:"refusals,omitempty"`
}

// Bid is what came of a request at one bidder.
type Bid struct {
	Bidder string `json:"bidder"`
	// +optional
	Ref RecordRef `json:"ref,omitzero"`
	// +optional
	Cost int64 `json:"cost,omitempty"`
	// Reason is empty for a bid that can be taken. The market reference lists the others.
	// +optional
	Reason BidReason `json:"reason,omitempty"`
	// Refused says in words why there is no bid, or why it was not taken.
	// +optional
	Refused string `json:"refused,omitempty"`
}

// BidReason names why a request has led to no deal with a bidder.
type BidReason string

// The reasons, from the first step of a trade to the last.
const (
	BidNoOffering  BidReason = "NoOffering"
	BidExcluded    BidReason = "Excluded"
	BidWithdrawn   BidReason = "Withdrawn"
	BidNoHeartbeat BidReason = "NoHeartbeat"
	BidUnreadable  BidReason = "Unreadable"
	BidTooSmall    BidReason = "TooSmall"
	BidAsking      BidReason = "Asking"
	BidNoEndpoint  BidReason = "NoEndpoint"
	BidUnreachable BidReason = "Unreachable"
	BidDeclined    BidReason = "Declined"
	BidSilent      BidReason = "Silent"
	BidUnusable    BidReason = "Unusable"
	BidDenied      BidReason = "Denied"
	BidNoReceipt   BidReason = "NoReceipt"
)

// Chosen says which bid won, and why.
type Chosen struct {
	URI string `json:"uri"`
	DID string `json:"did"`
	// Reason is firstFree, or bestWithinWindow for the cheapest.
	Reason string `json:"reason"`
	// Considered counts the answers that had come by then.
	Considered int32 `json:"considered"`
}

// Release is how far the bidder has been told that a contract ends.
type Release struct {
	StartedAt metav1.Time `json:"startedAt"`
	// Attempts counts the tries to tell it.
	Attempts int32 `json:"attempts"`
	// LastError says why the last try failed, if it did.
	// +optional
	LastError string `json:"lastError,omitempty"`
}

// RecordRef names one version of a record.
type RecordRef struct {
	URI string `json:"uri"`
	CID string `json:"cid"`
}

// Contract is what the two parties have published.
type Contract struct {
	// +optional
	RFP RecordRef `json:"rfp,omitzero"`
	// Bid is the bid that was chosen. It is stored before the accept is published.
	// +optional
	Bid RecordRef `json:"bid,omitzero"`
	// +optional
	Accept RecordRef `json:"accept,omitzero"`
	// +optional
	Receipt RecordRef `json:"receipt,omitzero"`
	// Winner is the bidder's DID.
	// +optional
	Winner string `json:"winner,omitempty"`
	// VMAddress is the ticket of the link that leads to the guest's sshd.
	// +optional
	VMAddress string `json:"vmAddress,omitempty"`
	// HostKeys are the guest's SSH host keys, each as its type and its base64.
	// +listType=atomic
	// +optional
	HostKeys []string `json:"hostKeys,omitempty"`
	// +optional
	Termination *Termination `json:"termination,omitempty"`
	// Outcome says how the request ended.
	// +optional
	Outcome string `json:"outcome,omitempty"`
	// Failure says why a contract that is Releasing will end as Failed.
	// +optional
	Failure string `json:"failure,omitempty"`
	// +optional
	StartedAt *metav1.MicroTime `json:"startedAt,omitempty"`
	// RequestedAt is when the RFP's key was chosen.
	// +optional
	RequestedAt *metav1.MicroTime `json:"requestedAt,omitempty"`
	// +optional
	AcceptedAt *metav1.MicroTime `json:"acceptedAt,omitempty"`
	// +optional
	ReceiptAt *metav1.MicroTime `json:"receiptAt,omitempty"`
	// ReportedAt is when the guest's address and host keys were both known.
	// +optional
	ReportedAt *metav1.MicroTime `json:"reportedAt,omitempty"`
	// +optional
	HeldAt *metav1.MicroTime `json:"heldAt,omitempty"`
	// +optional
	FinishedAt *metav1.MicroTime `json:"finishedAt,omitempty"`
}

// Termination is the bidder's report that a guest is gone.
type Termination struct {
	Reason string `json:"reason"`
	// +optional
	ExitCode *int64      `json:"exitCode,omitempty"`
	At       metav1.Time `json:"at"`
}

// Grant describes a guest's workload tokens.
type Grant struct {
	Issuer   string `json:"issuer"`
	Subject  string `json:"subject"`
	Audience string `json:"audience"`
	Role     string `json:"role"`
	// Record is the URI of the record that lists the guest's audiences, for a bidder that may need one.
	// +optional
	Record string `json:"record,omitempty"`
}

// SecretFile is one entry of a contract's secrets bundle.
//
// +kubebuilder:object:generate=false
type SecretFile struct {
	// Path is absolute, in the guest.
	Path  string `json:"path"`
	Value string `json:"value"`
	// Mode is octal and within 0600, which is the default.
	Mode string `json:"mode,omitempty"`
}
