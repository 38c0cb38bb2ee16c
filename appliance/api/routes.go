package api

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"
)

// RoutePrefix starts every route that is not an object. docs/daemon-reference.md lists them.
const RoutePrefix = "/berth/v1"

// Status describes a running daemon.
//
// +kubebuilder:object:generate=false
type Status struct {
	// Ready is true once the daemon has started and while its database and vault answer.
	Ready     bool      `json:"ready"`
	Version   string    `json:"version"`
	Appliance string    `json:"appliance"`
	PID       int       `json:"pid"`
	StartedAt time.Time `json:"startedAt"`
	// Range is the network that the clusters' subnets are cut from.
	Range string `json:"range"`
	// Ports is the range from which the clusters' ports are allocated.
	Ports    string        `json:"ports"`
	Checks   []Check       `json:"checks"`
	Clusters map[Phase]int `json:"clusters"`
	// Spares counts the control planes that have been started ahead of time, for new clusters to take over.
	Spares int `json:"spares,omitempty"`
	// Backups says whether a copy of the appliance is anywhere else.
	Backups string `json:"backups,omitempty"`
	// Bidders has a line for each bidder: what it offers, has sold and has free.
	Bidders []string `json:"bidders,omitempty"`
	// Gateways has a line for each gateway: its phase and its address.
	Gateways []string `json:"gateways,omitempty"`
	// Alerts says in plain words what is wrong with single clusters.
	Alerts []string `json:"alerts,omitempty"`
}

// Check is the result of looking at one part of the daemon or its host.
//
// +kubebuilder:object:generate=false
type Check struct {
	Name string `json:"name"`
	OK   bool   `json:"ok"`
	// Detail says what was found, or what is wrong and how to mend it.
	Detail string `json:"detail"`
}

// NewCheck returns a check that passed with a detail or, if there is an error, failed with its message.
func NewCheck(name, detail string, err error) Check {
	if err != nil {
		detail = err.Error()
	}
	return Check{Name: name, OK: err == nil, Detail: detail}
}

// KubeconfigRequest asks for a new credential.
//
// +kubebuilder:object:generate=false
type KubeconfigRequest struct {
	// TTLSeconds is the credential's lifetime, at least 60. Zero lasts until it is revoked.
	TTLSeconds int64 `json:"ttlSeconds"`
	// User is the name under which the cluster knows the holder. Empty means its owner.
	User string `json:"user,omitempty"`
	// Role is view, edit or admin. It is required with a user, and otherwise admin.
	Role Role `json:"role,omitempty"`
	// OIDC asks for a kubeconfig without a credential, which signs its holder in with the cluster's provider.
	OIDC bool `json:"oidc,omitempty"`
}

// Role names the ClusterRole that a kubeconfig's holder has in the whole cluster.
type Role string

// The roles. RoleAdmin is cluster-admin. RoleCSR marks a certificate from the cluster's own signer, whose rights its bindings decide.
const (
	RoleView  Role = "view"
	RoleEdit  Role = "edit"
	RoleAdmin Role = "admin"
	RoleCSR   Role = "csr"
)

// Check returns an error unless a kubeconfig can be issued for the user and the role.
func (r KubeconfigRequest) Check() error {
	reserved := slices.ContainsFunc([]string{"system:", "berth:", "oidc:", "did:"}, func(prefix string) bool { return strings.HasPrefix(r.User, prefix) })
	switch {
	case len(r.User) > 64 || strings.TrimSpace(r.User) != r.User || strings.ContainsFunc(r.User, func(r rune) bool { return !unicode.IsPrint(r) }):
		return errors.New("a user's name is up to 64 bytes of printable text, with no space at either end")
	case reserved:
		return fmt.Errorf("names like %q belong to Kubernetes, to Berth or to a provider: choose another", r.User)
	case r.User != "" && r.Role == "":
		return errors.New("give the user a role: view, edit or admin")
	case r.Role != "" && !slices.Contains([]Role{RoleView, RoleEdit, RoleAdmin}, r.Role):
		return fmt.Errorf("there is no role %.32q: choose view, edit or admin", r.Role)
	case r.User == "" && r.Role != "" && r.Role != RoleAdmin:
		return fmt.Errorf("name the user who gets the role %s, since the owner is always admin", r.Role)
	}
	return nil
}

// MachineAlertsFile is where the image's init keeps the machine's own alerts, one on each line, for the daemon's status.
const MachineAlertsFile = "/run/berth-init/alerts"

// MaxManifests bounds the manifests of a new cluster, in bytes.
const MaxManifests = 8 << 20

// ClusterRequest asks for a cluster that begins with more than its spec.
//
// +kubebuilder:object:generate=false
type ClusterRequest struct {
	Cluster *Cluster `json:"cluster"`
	// From names a cluster in the same namespace, whose objects, images, volumes and vault the new one gets.
	From string `json:"from,omitempty"`
	// Manifests is YAML that is applied once the cluster serves.
	Manifests string `json:"manifests,omitempty"`
}

// Kubeconfig is a credential with its private key, which Berth returns once and does not keep.
//
// +kubebuilder:object:generate=false
type Kubeconfig struct {
	Serial     string `json:"serial"`
	Kubeconfig string `json:"kubeconfig"`
}

// Credential is the record of one kubeconfig.
//
// +kubebuilder:object:generate=false
type Credential struct {
	Serial    string    `json:"serial"`
	Subject   string    `json:"subject"`
	CreatedAt time.Time `json:"createdAt"`
	// NotAfter is absent for a credential that lasts until it is revoked.
	NotAfter  *time.Time `json:"notAfter,omitempty"`
	Revoked   bool       `json:"revoked"`
	RevokedAt *time.Time `json:"revokedAt,omitempty"`
	// Role is empty for a kubeconfig of the owner's.
	Role Role `json:"role,omitempty"`
}

// CredentialList is a cluster's credentials, oldest first.
//
// +kubebuilder:object:generate=false
type CredentialList struct {
	Items []Credential `json:"items"`
}

// ConfigResult says what applying a configuration did.
//
// +kubebuilder:object:generate=false
type ConfigResult struct {
	// Applied lists the changed settings that are now in force.
	Applied []string `json:"applied"`
	// NeedRestart lists the changed settings that the daemon takes at its next start.
	NeedRestart []string `json:"needRestart"`
	// StartupFile is the file that the daemon was started with. It wins again at the next start.
	StartupFile string `json:"startupFile,omitempty"`
}

// Progress is one line in the answer of a route that takes long.
//
// +kubebuilder:object:generate=false
type Progress struct {
	Step string `json:"step,omitempty"`
	// Done and Total count bytes. Total is zero where it is not known.
	Done  int64 `json:"done,omitempty"`
	Total int64 `json:"total,omitempty"`
	// Finished marks the last line, and Error says why the work failed if it did.
	Finished bool   `json:"finished,omitempty"`
	Error    string `json:"error,omitempty"`
}
