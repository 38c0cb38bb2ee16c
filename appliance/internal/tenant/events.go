package tenant

// The types of the frames of subscribeClusters.
const (
	ClusterFrame = "#cluster"
	MemberFrame  = "#member"
	ClaimFrame   = "#nodeClaim"
	InfoFrame    = "#info"
)

// Mark is what the events about objects share.
type Mark struct {
	// Snapshot is true before the info SnapshotComplete.
	Snapshot bool `json:"snapshot,omitempty"`
	Deleted  bool `json:"deleted,omitempty"`
}

// ClusterEvent is the body of a ClusterFrame.
type ClusterEvent struct {
	Cluster
	Mark
}

// MemberEvent is the body of a MemberFrame.
type MemberEvent struct {
	Cluster string `json:"cluster"`
	Member  string `json:"member"`
	Phase   string `json:"phase"`
	Mark
}

// ClaimEvent is the body of a ClaimFrame.
type ClaimEvent struct {
	Cluster       string `json:"cluster"`
	Name          string `json:"name"`
	NodeName      string `json:"nodeName"`
	Phase         string `json:"phase"`
	Message       string `json:"message,omitempty"`
	ContractPhase string `json:"contractPhase,omitempty"`
	Outcome       string `json:"outcome,omitempty"`
	Bidder        string `json:"bidder,omitempty"`
	FQDN          string `json:"fqdn,omitempty"`

	// The rest is Berth's own: whether the node is not rented, whether it takes pods, and when each step of its rental was done.
	OwnMachine  bool   `json:"ownMachine,omitempty"`
	Ready       bool   `json:"ready,omitempty"`
	CreatedAt   string `json:"createdAt,omitempty"`
	RequestedAt string `json:"requestedAt,omitempty"`
	AcceptedAt  string `json:"acceptedAt,omitempty"`
	ReceiptAt   string `json:"receiptAt,omitempty"`
	BootedAt    string `json:"bootedAt,omitempty"`
	JoinedAt    string `json:"joinedAt,omitempty"`
	ReadyAt     string `json:"readyAt,omitempty"`
	Mark
}

// InfoEvent is the body of an InfoFrame.
type InfoEvent struct {
	Name string `json:"name"`
}
