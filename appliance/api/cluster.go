package api

import (
	"cmp"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Cluster is one hosted Kubernetes control plane.
//
// +kubebuilder:object:root=true
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name="Phase",type=string,JSONPath=".status.phase"
// +kubebuilder:printcolumn:name="Version",type=string,JSONPath=".status.version"
// +kubebuilder:printcolumn:name="URL",type=string,JSONPath=".status.URL"
// +kubebuilder:printcolumn:name="Reason",type=string,JSONPath=".status.conditions[?(@.type==\"Ready\")].reason",priority=1
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=".metadata.creationTimestamp"
// +kubebuilder:validation:XValidation:rule="self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')",message="a cluster's name is at most 63 lowercase letters, digits and dashes, and starts and ends with a letter or digit"
type Cluster struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	// +kubebuilder:default={}
	// +optional
	Spec ClusterSpec `json:"spec"`
	// +optional
	Status ClusterStatus `json:"status,omitzero"`
}

// ClusterList is a list of clusters.
//
// +kubebuilder:object:root=true
type ClusterList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []Cluster `json:"items"`
}

// ClusterSpec is what is wanted of a cluster.
//
// +kubebuilder:validation:XValidation:rule="has(self.account) == has(oldSelf.account) && (!has(self.account) || self.account == oldSelf.account)",message="a cluster's account cannot change"
// +kubebuilder:validation:XValidation:rule="!has(self.account) || !has(self.nodes) || !has(self.nodes.local) || self.nodes.local == 0",message="only the operator's own clusters can have local nodes, since their admin is root on the host: rent nodes, or join a machine"
type ClusterSpec struct {
	// Account is the owner's DID, and cannot change. Without one the cluster is the operator's.
	// +kubebuilder:validation:MaxLength=155
	// +kubebuilder:validation:Pattern=`^did:[a-z]+:[a-zA-Z0-9._:%-]*[a-zA-Z0-9._-]$`
	// +optional
	Account string `json:"account,omitempty"`
	// Running says whether the control plane should be up. A cluster that is not running keeps its data.
	// +kubebuilder:default=true
	// +optional
	Running *bool `json:"running,omitempty"`
	// Version is the wanted Kubernetes version, such as 1.37.3. A change is an upgrade. With "1.37", a cluster that runs another minor version gets the newest patch, and then keeps it. Empty means the one that it has, which at first is the appliance's default.
	// +kubebuilder:validation:MaxLength=16
	// +kubebuilder:validation:Pattern=`^1\.(3[3-9]|[4-9][0-9])(\.(0|[1-9][0-9]{0,2}))?$`
	// +kubebuilder:validation:XValidation:rule="self.matches('^1[.]3[3-7]([.]|$)')",message="this Berth's nodes run Kubernetes 1.33 to 1.37: choose a version from `berth cluster versions`, or update Berth"
	// +optional
	Version string `json:"version,omitempty"`
	// PodWait is how long an upgrade waits for the pods outside kube-system to end before it goes ahead. Unset, that is 30 minutes.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="duration(self) >= duration('0s')",message="expected a duration such as 10m, or 0s"
	// +optional
	PodWait *metav1.Duration `json:"podWait,omitempty"`
	// SleepAfter is how long the cluster may be idle before its control plane's processes are stopped. Unset, it never sleeps.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="duration(self) >= duration('1s')",message="expected a duration of at least 1s, such as 10m"
	// +optional
	SleepAfter *metav1.Duration `json:"sleepAfter,omitempty"`
	// SleepWorkloads lets the cluster sleep although it has Deployments or StatefulSets. It then ends their pods and gives up its nodes, and a
	// visitor to an Ingress wakes it. Without sleepAfter, it sleeps after 10 minutes.
	// +optional
	SleepWorkloads bool `json:"sleepWorkloads,omitempty"`
	// DeleteAfter is how long after its creation the cluster is deleted, whatever its phase.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="duration(self) >= duration('1s')",message="expected a duration of at least 1s, such as 2h"
	// +optional
	DeleteAfter *metav1.Duration `json:"deleteAfter,omitempty"`
	// ServiceAccountIssuer is the issuer of ServiceAccount tokens, from the next start on. Empty means
	// https://kubernetes.default.svc.cluster.local.
	// +kubebuilder:validation:MaxLength=256
	// +kubebuilder:validation:Pattern=`^https://[a-zA-Z0-9][-a-zA-Z0-9._~:/]*$`
	// +optional
	ServiceAccountIssuer string `json:"serviceAccountIssuer,omitempty"`
	// APIAudiences are the audiences that the apiserver accepts in a token, from the next start on. Empty means the issuer.
	// +kubebuilder:validation:MaxItems=16
	// +kubebuilder:validation:items:MaxLength=256
	// +kubebuilder:validation:items:Pattern=`^[-a-zA-Z0-9._~:/]+$`
	// +listType=atomic
	// +optional
	APIAudiences []string `json:"apiAudiences,omitempty"`
	// PublishIssuer serves the OpenID discovery documents of its ServiceAccount tokens to anyone, at status.issuer.
	// +optional
	PublishIssuer bool `json:"publishIssuer,omitempty"`
	// OIDC lets people sign in with an OpenID Connect provider.
	// +optional
	OIDC *OIDC `json:"oidc,omitempty"`
	// Limits replace the appliance's.
	// +optional
	Limits ClusterLimits `json:"limits,omitzero"`
	// Features are its feature gates, API groups and admission plugins.
	// +optional
	Features Features `json:"features,omitzero"`
	// Metrics can be false, and then Berth leaves the Metrics API to a server that you install.
	// +optional
	Metrics *bool `json:"metrics,omitempty"`
	// StartRequests counts requests to start. Raising it wakes a sleeping cluster, and retries a start or an upgrade that failed.
	// +optional
	StartRequests int64 `json:"startRequests,omitempty"`
	// Nodes says how the cluster gets nodes. What is left out is the appliance's setting.
	// +optional
	Nodes NodeSettings `json:"nodes,omitzero"`

	// Vault gives the cluster an OpenBao server of its own, and syncs its ExternalSecrets. Turning it off keeps the data.
	// +optional
	Vault bool `json:"vault,omitempty"`

	// Gateway names the gateway whose quotas and node settings apply, and whose deletion deletes the cluster.
	// +optional
	Gateway GatewayRef `json:"gateway,omitzero"`

	// PublishInfra makes the gateway copy the cluster's nodes to a record in its owner's repo.
	// +optional
	PublishInfra bool `json:"publishInfra,omitempty"`
}

// ClusterStatus is what was observed of a cluster.
type ClusterStatus struct {
	// +optional
	Phase Phase `json:"phase,omitempty"`
	// URL is the HTTPS address at which clients reach the cluster's API.
	// +optional
	URL string `json:"URL,omitempty"`
	// +optional
	Front FrontStatus `json:"front,omitzero"`
	// Instance is the id that the cluster's database, keys, port and subnet belong to. A cluster that is created again gets a new one.
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{16}$`
	// +optional
	Instance string `json:"instance,omitempty"`
	// FirstInstance is set once a restore has replaced the instance. The cluster's names on the shared port keep this id.
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{16}$`
	// +optional
	FirstInstance string `json:"firstInstance,omitempty"`
	// Appliance is the id of the appliance that reconciles the cluster.
	// +optional
	Appliance string `json:"appliance,omitempty"`
	// Slot names the set of control-plane processes that serves: a or b. An upgrade moves to the other.
	// +kubebuilder:validation:Enum=a;b
	// +optional
	Slot string `json:"slot,omitempty"`
	// Version is the active slot's Kubernetes version.
	// +kubebuilder:validation:Pattern=`^[0-9]+\.[0-9]+\.[0-9]+$`
	// +optional
	Version string `json:"version,omitempty"`
	// RetainedVersion is the Kubernetes version that the idle slot last ran, which a rollback returns to.
	// +optional
	RetainedVersion string `json:"retainedVersion,omitempty"`
	// Upgrade is the last upgrade or rollback.
	// +optional
	Upgrade Upgrade `json:"upgrade,omitzero"`
	// Settings is a digest of the features and the published issuer that the control plane was started with.
	// +optional
	Settings string `json:"settings,omitempty"`
	// Issuer is where the discovery documents of its ServiceAccount tokens are published.
	// +optional
	Issuer string `json:"issuer,omitempty"`
	// WakeBytes is the memory that its local nodes had when they were last put to sleep. A visitor wakes it only if the host has that.
	// +optional
	WakeBytes int64 `json:"wakeBytes,omitempty"`
	// Subnet is the subnet of the cluster's network namespace.
	// +optional
	Subnet string `json:"subnet,omitempty"`
	// Members lists the control plane's running processes.
	// +listType=map
	// +listMapKey=name
	// +optional
	Members []MemberStatus `json:"members,omitempty"`
	// WakeAt is when a sleeping cluster wakes for its next CronJob.
	// +optional
	WakeAt *metav1.Time `json:"wakeAt,omitempty"`
	// NodeExpiry is the Unix time at which the first node's session ends. Zero means never; absent means unknown.
	// +optional
	NodeExpiry *int64 `json:"nodeExpiry,omitempty"`
	// +optional
	Nodes ClusterNodes `json:"nodes,omitzero"`
	// Volumes lists the volumes of the StorageClass berth.
	// +listType=atomic
	// +optional
	Volumes []ClusterVolume `json:"volumes,omitempty"`
	// Backups says how recent the cluster's backups are.
	// +optional
	Backups BackupStatus `json:"backups,omitzero"`

	// StoredBytes is the size of the cluster's objects, rounded up to 64 KiB.
	// +optional
	StoredBytes int64 `json:"storedBytes,omitempty"`
	// AccountQuota is the gateway's limit on the bytes in all of the owner's clusters, or -1 for no limit. It stays in force while the gateway is missing.
	// +optional
	AccountQuota int64 `json:"accountQuota,omitempty"`
	// DiskBytes is the size of its table, with their history and the indexes, rounded up to 1 MiB.
	// +optional
	DiskBytes int64 `json:"diskBytes,omitempty"`
	// CompactionLag is how many old revisions wait to be removed from the table. It is absent unless compaction is behind.
	// +optional
	CompactionLag int64 `json:"compactionLag,omitempty"`
	// Alerts says what the operator should look into, even if the cluster is Ready.
	// +listType=atomic
	// +optional
	Alerts []string `json:"alerts,omitempty"`
	// AlertReasons has one word for each of alerts.
	// +listType=atomic
	// +optional
	AlertReasons []string `json:"alertReasons,omitempty"`
	// +listType=map
	// +listMapKey=type
	// +optional
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// FrontStatus describes the API proxy, which listens on the host and passes requests on to the cluster's kube-apiserver.
type FrontStatus struct {
	// Address is where the API proxy listens on the host.
	Address string `json:"address"`
	// Port is allocated to the cluster for as long as it exists.
	Port int32 `json:"port"`
	// Ready says whether requests are passed on at once.
	Ready bool `json:"ready"`
}

// MemberStatus describes one process of a control plane.
type MemberStatus struct {
	Name string `json:"name"`
	// PID is the process id on the appliance.
	PID int32 `json:"pid"`
}

// Phase sums up a cluster's state.
//
// +kubebuilder:validation:Enum=Initializing;Ready;Sleeping;Unavailable;Draining
type Phase string

// The phases of a cluster.
const (
	PhaseInitializing Phase = "Initializing"
	PhaseReady        Phase = "Ready"
	PhaseSleeping     Phase = "Sleeping"
	PhaseUnavailable  Phase = "Unavailable"
	PhaseDraining     Phase = "Draining"
)

// The types of a cluster's conditions.
const (
	ConditionReady                      = "Ready"
	ConditionReachable                  = "Reachable"
	ConditionTenantPathShut             = "TenantPathShut"
	ConditionTeardownBlocked            = "TeardownBlocked"
	ConditionRevocationPending          = "RevocationPending"
	ConditionIdentityVerificationFailed = "IdentityVerificationFailed"
	ConditionTenantBootstrapped         = "TenantBootstrapped"
	ConditionManifestsApplied           = "ManifestsApplied"
)

// The reasons of the ManifestsApplied condition.
const (
	ReasonApplying        = "Applying"
	ReasonApplied         = "Applied"
	ReasonManifestRefused = "ManifestRefused"
)

// ManifestsAnnotation names the manifests that are yet to be applied to a new cluster. They may hold Secrets, so the vault has them.
const ManifestsAnnotation = Group + "/manifests"

// The reasons of the Ready condition.
const (
	ReasonServing                    = "ProcessGroupServing"
	ReasonInitializing               = "Initializing"
	ReasonMembersUnhealthy           = "MembersUnhealthy"
	ReasonAwaitRevocationSettled     = "AwaitRevocationSettled"
	ReasonOutOfMemory                = "OutOfMemory"
	ReasonInitTimeout                = "InitTimeout"
	ReasonIdentityVerificationFailed = "IdentityVerificationFailed"
	ReasonSleeping                   = "Sleeping"
	ReasonAwaitTenantPathShut        = "AwaitTenantPathShut"
	ReasonStopped                    = "Stopped"
	ReasonDraining                   = "Draining"
)

// ReasonFrontClosed is the Reachable condition's reason when a sleeping cluster has no listener.
const ReasonFrontClosed = "FrontClosed"

// The reasons of the TeardownBlocked condition.
const (
	ReasonSessionCapRefuses   = "SessionCapRefuses"
	ReasonTeardownGateTimeout = "TeardownGateTimeout"
	ReasonTeardownStepFailing = "TeardownStepFailing"
)

// NewCluster returns a cluster as the operator makes it, for an account or, with an empty one, for themselves.
func NewCluster(name, account string) *Cluster {
	cluster := &Cluster{ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: Namespace(account)}, Spec: ClusterSpec{Account: account}}
	if account != "" {
		cluster.Labels = map[string]string{OperatorLabel: "true"}
	}
	return cluster
}

// MadeByOperator reports whether the cluster is the operator's own, or one that they made for an account.
func (c *Cluster) MadeByOperator() bool { return c.Spec.Account == "" || c.Labels[OperatorLabel] != "" }

// IsRunning reports whether the spec asks for the control plane to be up.
func (c *Cluster) IsRunning() bool { return c.Spec.Running == nil || *c.Spec.Running }

// Phase returns the cluster's phase, also before its first status is written.
func (c *Cluster) Phase() Phase { return cmp.Or(c.Status.Phase, PhaseInitializing) }

// Subject returns the name under which the cluster's owner is known to it.
func (c *Cluster) Subject() string {
	if c.Spec.Account == "" {
		return OperatorSubject
	}
	return c.Spec.Account
}

// Condition returns the condition of the given type, or the zero value if there is none.
func (c *Cluster) Condition(conditionType string) metav1.Condition {
	if found := meta.FindStatusCondition(c.Status.Conditions, conditionType); found != nil {
		return *found
	}
	return metav1.Condition{}
}

// IdleTime returns how long the cluster may be idle before it sleeps, or zero if it never does.
func (c *Cluster) IdleTime() time.Duration {
	switch {
	case c.Spec.SleepAfter != nil:
		return c.Spec.SleepAfter.Duration
	case c.Spec.SleepWorkloads:
		return 10 * time.Minute
	}
	return 0
}
