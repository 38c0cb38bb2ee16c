// Package tenant is what a gateway and its clients say to each other. The lexicons in appliance/api/lexicons describe
// the same. It builds everywhere.
package tenant

import (
	"encoding/json"

	"github.com/berth/berth/appliance/api"
)

const (
	clusterPrefix = "com.publicdomainrelay.temp.cluster."
	k8sPrefix     = "computer.socialweb.k8s."
)

// The methods.
const (
	CreateCluster     = clusterPrefix + "createCluster"
	ControlPlaneUp    = clusterPrefix + "controlPlaneUp"
	ControlPlaneDown  = clusterPrefix + "controlPlaneDown"
	DeleteCluster     = clusterPrefix + "deleteCluster"
	ListClusters      = clusterPrefix + "listClusters"
	GetKubeconfig     = clusterPrefix + "getKubeconfig"
	ListKubeconfigs   = clusterPrefix + "listKubeconfigs"
	RevokeKubeconfig  = clusterPrefix + "revokeKubeconfig"
	RevokeIdentity    = clusterPrefix + "revokeIdentity"
	SetPublishInfra   = clusterPrefix + "setPublishInfra"
	SubscribeClusters = clusterPrefix + "subscribeClusters"
	Apply             = k8sPrefix + "kubectlApplyServerSide"
	GetJob            = k8sPrefix + "getJob"
	DeleteVolume      = k8sPrefix + "deleteVolume"
	ListVersions      = k8sPrefix + "listVersions"
)

// Named is the input of a method that takes only a cluster's name.
type Named struct {
	Name string `json:"name"`
}

// StopInput is the input of controlPlaneDown.
type StopInput struct {
	Name string `json:"name"`
	// DeleteVolumes releases also the rented nodes that hold local volumes. Otherwise those stay until their contracts end.
	DeleteVolumes bool `json:"deleteVolumes,omitempty"`
}

// CreateInput is the input of createCluster.
type CreateInput struct {
	Name     string `json:"name"`
	Version  string `json:"version,omitempty"`
	MinNodes *int32 `json:"minNodes,omitempty"`
	// TTLSeconds is how long after its creation the cluster is deleted.
	TTLSeconds *int64 `json:"ttlSeconds,omitempty"`
}

// Phase is the output of the methods that change one. It is never Sleeping.
type Phase struct {
	Phase string `json:"phase"`
}

// Clusters is the output of listClusters.
type Clusters struct {
	Clusters []Cluster `json:"clusters"`
}

// Cluster is a cluster as its owner sees it. The fields after TeardownBlocked are Berth's own.
type Cluster struct {
	Name            string `json:"name"`
	Phase           string `json:"phase"`
	Running         bool   `json:"running"`
	Instance        string `json:"instance"`
	Server          string `json:"server"`
	TeardownBlocked bool   `json:"teardownBlocked"`

	UID     string `json:"uid,omitempty"`
	Reason  string `json:"reason,omitempty"`
	Message string `json:"message,omitempty"`
	// Sleeping is true of a Ready cluster that its next request wakes.
	Sleeping     bool   `json:"sleeping,omitempty"`
	Version      string `json:"version,omitempty"`
	CreatedAt    string `json:"createdAt,omitempty"`
	ExpiresAt    string `json:"expiresAt,omitempty"`
	StoredBytes  int64  `json:"storedBytes,omitempty"`
	PublishInfra bool   `json:"publishInfra,omitempty"`
	MinNodes     int32  `json:"minNodes,omitempty"`
	ReadyNodes   int32  `json:"readyNodes,omitempty"`
	// NodesMessage says why pods wait for a node.
	NodesMessage string `json:"nodesMessage,omitempty"`
	// NodesWarning is the first thing that the owner should know about a node or its volumes.
	NodesWarning string `json:"nodesWarning,omitempty"`
	// RentedVolumes names the first 16 volumes whose only copy is on a rented node, and RentedVolumeCount counts them all.
	RentedVolumes     []string `json:"rentedVolumes,omitempty"`
	RentedVolumeCount int32    `json:"rentedVolumeCount,omitempty"`
	// Volumes are those of the StorageClass berth.
	Volumes []api.ClusterVolume `json:"volumes,omitempty"`
}

// VolumeInput is the input of deleteVolume.
type VolumeInput struct {
	Cluster string `json:"cluster"`
	Name    string `json:"name"`
}

// KubeconfigInput is the input of getKubeconfig.
type KubeconfigInput struct {
	Name       string   `json:"name"`
	TTLSeconds *int64   `json:"ttlSeconds,omitempty"`
	NoExpiry   bool     `json:"noExpiry,omitempty"`
	User       string   `json:"user,omitempty"`
	Role       api.Role `json:"role,omitempty"`
}

// Kubeconfig is the output of getKubeconfig.
type Kubeconfig struct {
	Kubeconfig string `json:"kubeconfig"`
	Instance   string `json:"instance"`
	Serial     string `json:"serial"`
}

// Credentials is the output of listKubeconfigs.
type Credentials struct {
	Kubeconfigs []Credential `json:"kubeconfigs"`
}

// Credential is the record of one kubeconfig.
type Credential struct {
	Serial    string   `json:"serial"`
	CreatedAt string   `json:"createdAt"`
	NotAfter  string   `json:"notAfter"`
	NoExpiry  bool     `json:"noExpiry"`
	Revoked   bool     `json:"revoked"`
	RevokedAt string   `json:"revokedAt,omitempty"`
	User      string   `json:"user,omitempty"`
	Role      api.Role `json:"role,omitempty"`
}

// RevokeInput is the input of revokeKubeconfig.
type RevokeInput struct {
	Name   string `json:"name"`
	Serial string `json:"serial"`
}

// Revoked is the output of revokeKubeconfig.
type Revoked struct {
	Serial  string `json:"serial"`
	Revoked bool   `json:"revoked"`
}

// IdentityInput is the input of revokeIdentity.
type IdentityInput struct {
	DID  string `json:"did,omitempty"`
	Name string `json:"name,omitempty"`
}

// Revocations is the output of revokeIdentity.
type Revocations struct {
	Revoked []Revocation `json:"revoked"`
}

// Revocation says how far one cluster has got: Revoked or RevocationPending.
type Revocation struct {
	Name  string `json:"name"`
	State string `json:"state"`
}

// PublishInput is the input of setPublishInfra.
type PublishInput struct {
	Name    string `json:"name"`
	Publish *bool  `json:"publish"`
}

// Published is the output of setPublishInfra.
type Published struct {
	Phase        string `json:"phase"`
	PublishInfra bool   `json:"publishInfra"`
}

// ApplyInput is the input of kubectlApplyServerSide.
type ApplyInput struct {
	Cluster      string          `json:"cluster"`
	Manifest     json.RawMessage `json:"manifest"`
	Namespace    string          `json:"namespace,omitempty"`
	Name         string          `json:"name,omitempty"`
	FieldManager string          `json:"fieldManager,omitempty"`
	Force        bool            `json:"force,omitempty"`
	DryRun       bool            `json:"dryRun,omitempty"`
}

// Applied is the output of kubectlApplyServerSide.
type Applied struct {
	APIVersion      string          `json:"apiVersion"`
	Kind            string          `json:"kind"`
	Namespace       string          `json:"namespace,omitempty"`
	Name            string          `json:"name"`
	UID             string          `json:"uid"`
	ResourceVersion string          `json:"resourceVersion"`
	Generation      int64           `json:"generation"`
	DryRun          bool            `json:"dryRun"`
	Object          json.RawMessage `json:"object"`
}

// JobInput is the input of getJob. Like all parameters of a query, its number travels as text.
type JobInput struct {
	Cluster   string `json:"cluster"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	TailLines *int64 `json:"tailLines,omitempty,string"`
}

// Job is the output of getJob.
type Job struct {
	Namespace      string      `json:"namespace"`
	Name           string      `json:"name"`
	UID            string      `json:"uid"`
	Phase          string      `json:"phase"`
	Active         int32       `json:"active"`
	Succeeded      int32       `json:"succeeded"`
	Failed         int32       `json:"failed"`
	StartTime      string      `json:"startTime,omitempty"`
	CompletionTime string      `json:"completionTime,omitempty"`
	Conditions     []Condition `json:"conditions"`
	Pods           []Pod       `json:"pods"`
}

// Condition is one of a Job's.
type Condition struct {
	Type    string `json:"type"`
	Status  string `json:"status"`
	Reason  string `json:"reason,omitempty"`
	Message string `json:"message,omitempty"`
}

// Pod is one of a Job's.
type Pod struct {
	Name       string      `json:"name"`
	Phase      string      `json:"phase"`
	Node       string      `json:"node,omitempty"`
	Containers []Container `json:"containers"`
	// Kept is true of a pod that has gone with its node, as it was before that.
	Kept bool `json:"kept,omitempty"`
}

// Container is one of a pod's. Its state is Waiting, Running or Terminated.
type Container struct {
	Name     string `json:"name"`
	Image    string `json:"image,omitempty"`
	State    string `json:"state"`
	Reason   string `json:"reason,omitempty"`
	Message  string `json:"message,omitempty"`
	ExitCode *int32 `json:"exitCode,omitempty"`
	Log      string `json:"log,omitempty"`
	// LogCut is true if the log had more than Log.
	LogCut   bool   `json:"logCut,omitempty"`
	LogError string `json:"logError,omitempty"`
}
