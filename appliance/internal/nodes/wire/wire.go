// Package wire is what a node and its cluster's daemon say to each other over the link. It builds everywhere.
//
// The link proves the node's key. A join ties that key to one node, and from then on no request names a node or a cluster.
package wire

import (
	"net/netip"
	"time"
)

// The link's services.
const (
	// ControlService is HTTP from the node to the daemon, with the paths below.
	ControlService = "node"
	// APIServerService carries one connection to the cluster's API proxy.
	APIServerService = "apiserver"
	// TunnelService leads from the daemon into the node: a line with an address and port, a line that is empty or says
	// why not, and then the connection.
	TunnelService = "tunnel"
	// VisitorService is a link.Bundle from the daemon, each of whose strands is such a tunnel for an Ingress.
	VisitorService = "visitors"
	// VolumeService carries one connection of a volume to its server.
	VolumeService = "volume"
	// VolumeSyncService is opened by the daemon, and closed by the node once its pods' writes have reached their volumes.
	VolumeSyncService = "volume-sync"
)

// The paths of ControlService. A refusal is plain text. 410 says that the node has no place in any cluster,
// any other 4xx that asking again will not help.
const (
	JoinPath        = "/v1/join"
	CredentialsPath = "/v1/credentials"
	SyncPath        = "/v1/sync"
	ProgramsPath    = "/v1/programs/" // and ARCHITECTURE/runtime or ARCHITECTURE/kubernetes
	ImagesPath      = "/v1/images/"   // and one of the state's Images
	DownloadsPath   = "/downloads/"   // and SHA256/NAME
)

// SyncInterval is the longest that the daemon delays its answer to a sync. A link that is silent for LinkTimeout counts as down.
const (
	SyncInterval = 8 * time.Second
	LinkTimeout  = 20 * time.Second
)

// VolumeSyncTimeout is how long a node gets to write out what its pods have not synced.
const VolumeSyncTimeout = 10 * time.Second

// VolumesReady is the Mounter of a node that can mount the volumes on the appliance.
const VolumesReady = "ready"

// GuestAddress is what every rented node reports to its bidder, since a contract needs an address. It is an iroh ticket
// that leads nowhere: its key is the sha256 of "berth node".
const GuestAddress = "iroh://endpointac2g7wikhbnlyttn4mbyr6rhkxyhe6giuqutocwjuidzrnrtttasoaa"

// BundleDir is where a rented guest finds its bundle: EnvFile and ClaimFile.
const (
	BundleDir = "/etc/socialweb/node"
	EnvFile   = "apiserver.env"
	ClaimFile = "claim.json"
)

// Claim is the contents of ClaimFile.
type Claim struct {
	Node     string `json:"node"`
	Cluster  string `json:"cluster"`
	Role     string `json:"role"`
	Audience string `json:"audience"`
}

// Join asks for a place. A guest names its claim and shows its workload token; someone's own machine has a secret.
type Join struct {
	Cluster       string `json:"cluster,omitempty"`
	Node          string `json:"node,omitempty"`
	WorkloadToken string `json:"workloadToken,omitempty"`
	Secret        []byte `json:"secret,omitempty"`
}

// Place is the answer to a Join. It never changes.
type Place struct {
	Node       string       `json:"node"`
	ProviderID string       `json:"providerId"`
	PodRange   netip.Prefix `json:"podRange"`
}

// CredentialsRequest has the public half of a P-256 key, in PKIX form.
type CredentialsRequest struct {
	PublicKey []byte `json:"publicKey"`
}

// Credentials are good for one node, over its own link, for Lifetime. The certificates are PEM.
type Credentials struct {
	Client   []byte        `json:"client"`
	Server   []byte        `json:"server"`
	ServerCA []byte        `json:"serverCA"`
	ClientCA []byte        `json:"clientCA"`
	Pass     []byte        `json:"pass"`
	Lifetime time.Duration `json:"lifetime"`
}

// Report is what a node says of itself with each sync.
type Report struct {
	// Seen is the Digest of the state that the node has. The daemon answers at once if its own differs.
	Seen string `json:"seen,omitempty"`
	// Step is what the node is doing, or what fails. It is empty when all is well.
	Step    string `json:"step,omitempty"`
	Warning string `json:"warning,omitempty"`
	// Addresses are where machines on the node's own networks reach its link.
	Addresses []netip.AddrPort `json:"addresses,omitempty"`
	// Images maps each archive that was tried to "" or to why it failed.
	Images map[string]string `json:"images,omitempty"`
	// Mounter is VolumesReady, or says why not. It is empty if the agent is too old to know such volumes.
	Mounter string `json:"mounter,omitempty"`
	// Erased names the volumes that are to be erased and are gone.
	Erased []string `json:"erased,omitempty"`
}

// State is what a node should have.
type State struct {
	Digest string `json:"digest"`
	// Ticket is the daemon's, which changes with its addresses.
	Ticket        string `json:"ticket"`
	Version       string `json:"version"`
	APIServerPort int    `json:"apiserverPort"`
	Peers         []Peer `json:"peers,omitempty"`
	// Images name the archives, which are imported in this order.
	Images  []string            `json:"images,omitempty"`
	Mirrors map[string][]string `json:"mirrors,omitempty"`
	// Architectures has, for each archive whose images do not run everywhere, those that they run on.
	Architectures map[string][]string `json:"architectures,omitempty"`
	// LoadedNames are the full names of the images in the archives.
	LoadedNames []string `json:"loadedNames,omitempty"`
	// Registries says how to reach some registries and mirrors, by their hosts.
	Registries map[string]Registry `json:"registries,omitempty"`
	// FeatureGates are for the kubelet, from the agent's next start on.
	FeatureGates map[string]bool `json:"featureGates,omitempty"`
	// Volumes are directories to have under VolumesDir, and Erase those to remove. One in neither list is left alone.
	Volumes []string `json:"volumes,omitempty"`
	Erase   []string `json:"erase,omitempty"`
	// ClockJump changes when the daemon's clock has jumped, which may have ended the node's certificates.
	ClockJump time.Duration `json:"clockJump,omitempty"`
}

// Registry is as config.Registry.
type Registry struct {
	CA        string `json:"ca,omitempty"`
	PlainHTTP bool   `json:"plainHTTP,omitempty"`
	Username  string `json:"username,omitempty"`
	Password  string `json:"password,omitempty"`
}

// DataDir holds all that a node keeps, and VolumesDir its volumes.
const (
	DataDir    = "/var/lib/berth-node"
	VolumesDir = DataDir + "/volumes"
)

// Peer is another node of the cluster.
type Peer struct {
	Node      string           `json:"node"`
	Key       string           `json:"key"`
	PodRange  netip.Prefix     `json:"podRange"`
	Addresses []netip.AddrPort `json:"addresses,omitempty"`
}

// Program is a pinned download.
type Program struct {
	Name   string `json:"name"`
	SHA256 string `json:"sha256"`
}
