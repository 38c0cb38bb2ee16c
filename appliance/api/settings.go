package api

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/version"
)

// ClusterLimits replace the appliance's limits for one cluster.
type ClusterLimits struct {
	// Memory is that of the control plane, at least 512Mi.
	// +optional
	Memory *resource.Quantity `json:"memory,omitempty"`
	// CPUs is that of the control plane, from 100m to 1024.
	// +optional
	CPUs *resource.Quantity `json:"cpus,omitempty"`
	// Storage is the size of its objects, at least 8Mi.
	// +optional
	Storage *resource.Quantity `json:"storage,omitempty"`
	// WriteRate is how much it may write in a second, at least 64Ki.
	// +optional
	WriteRate *resource.Quantity `json:"writeRate,omitempty"`
	// LoadBalancerPorts is how many of the appliance's ports its Services may have. Unset, that is 32 for the operator's clusters, and
	// what the gateway's quota allows for an account's.
	// +kubebuilder:validation:Minimum=0
	// +kubebuilder:validation:Maximum=256
	// +optional
	LoadBalancerPorts *int32 `json:"loadBalancerPorts,omitempty"`
}

// Check returns an error that names the first limit which is out of range.
func (l ClusterLimits) Check() error {
	for _, limit := range []struct {
		name        string
		value       *resource.Quantity
		least, most string
	}{{"memory", l.Memory, "512Mi", "64Ti"}, {"cpus", l.CPUs, "100m", "1024"}, {"storage", l.Storage, "8Mi", "64Ti"}, {"writeRate", l.WriteRate, "64Ki", "64Ti"}} {
		if v := limit.value; v != nil && (v.Cmp(resource.MustParse(limit.least)) < 0 || v.Cmp(resource.MustParse(limit.most)) > 0) {
			return fmt.Errorf("the limit %s is %s: give %s to %s", limit.name, v, limit.least, limit.most)
		}
	}
	return nil
}

// Features change what a cluster's Kubernetes does. Each name must be on the list in docs/cluster-reference.md#settings. A change
// restarts the control plane.
type Features struct {
	// FeatureGates turns gates on or off.
	// +kubebuilder:validation:MaxProperties=64
	// +optional
	FeatureGates map[string]bool `json:"featureGates,omitempty"`
	// APIGroups turns versions of API groups, such as resource.k8s.io/v1beta2, on or off.
	// +kubebuilder:validation:MaxProperties=64
	// +optional
	APIGroups map[string]bool `json:"apiGroups,omitempty"`
	// AdmissionPlugins turns plugins on or off.
	// +kubebuilder:validation:MaxProperties=64
	// +optional
	AdmissionPlugins map[string]bool `json:"admissionPlugins,omitempty"`
}

// IsZero reports whether Kubernetes' defaults apply.
func (f Features) IsZero() bool {
	return len(f.FeatureGates)+len(f.APIGroups)+len(f.AdmissionPlugins) == 0
}

// A Feature is one thing that a cluster may turn on or off.
//
// +kubebuilder:object:generate=false
type Feature struct {
	// Since is the first minor version of Kubernetes that has it, and has not locked it.
	Since uint
	// Needs is a gate that must be on with it.
	Needs string
}

// FeatureGates lists the gates that a cluster may set. None of them changes how its processes reach the store, the host or the daemon.
func FeatureGates() map[string]Feature {
	return map[string]Feature{
		"AtomicWriteVolumeUserFields": {Since: 37}, "CSIVolumeHealth": {}, "ContainerStopSignals": {}, "CrossNamespaceVolumeDataSource": {},
		"DRAListTypeAttributes": {Since: 36}, "DRANodeAllocatableResources": {Since: 36}, "DRAWorkloadResourceClaims": {Since: 37, Needs: "GenericWorkload"},
		"EmptyDirVolumeMode": {Since: 37}, "GRPCContainerProbeTLS": {Since: 37}, "GenericWorkload": {Since: 35}, "H2CContainerProbe": {Since: 37},
		"ImageVolumeWithDigest": {Since: 36}, "MutablePVNodeAffinity": {Since: 35},
		"PodLogsQuerySplitStreams": {}, "ReduceDefaultCrashLoopBackOffDecay": {}, "StatefulSetRecreateStrategy": {Since: 37},
		"TaintTolerationComparisonOperators": {Since: 35}, "TopologyAwareWorkloadScheduling": {Since: 36, Needs: "GenericWorkload"},
		"WorkloadWithJob": {Since: 36, Needs: "GenericWorkload"},
	}
}

// APIGroups lists the group versions that a cluster may turn on. All are off by default, so Berth itself needs none.
func APIGroups() map[string]Feature { //nolint:revive // Kubernetes calls them that
	return map[string]Feature{
		"networking.k8s.io/v1beta1": {}, "resource.k8s.io/v1alpha3": {}, "resource.k8s.io/v1beta1": {}, "resource.k8s.io/v1beta2": {},
		"scheduling.k8s.io/v1alpha3": {Since: 37}, "scheduling.k8s.io/v1beta1": {Since: 37}, "storage.k8s.io/v1beta1": {},
	}
}

// AdmissionPlugins lists the plugins that a cluster may turn on or off. Those that Berth's own rules rest on are not among them.
func AdmissionPlugins() map[string]Feature {
	return map[string]Feature{
		"AlwaysPullImages": {}, "DefaultIngressClass": {}, "DefaultStorageClass": {}, "DefaultTolerationSeconds": {}, "DenyServiceExternalIPs": {},
		"ExtendedResourceToleration": {}, "LimitPodHardAntiAffinityTopology": {}, "LimitRanger": {}, "NamespaceAutoProvision": {},
		"OwnerReferencesPermissionEnforcement": {}, "PodNodeSelector": {}, "PodTolerationRestriction": {}, "ResourceQuota": {},
	}
}

// Check returns an error unless a version of Kubernetes, which may lack its patch, starts with these features.
func (f Features) Check(kubernetes string) error {
	parsed, err := version.ParseGeneric(kubernetes)
	if err != nil {
		return err
	}
	check := func(kind string, wanted map[string]bool, known map[string]Feature) error {
		for _, name := range slices.Sorted(maps.Keys(wanted)) {
			switch feature, listed := known[name]; {
			case !listed:
				return fmt.Errorf("%.64q is not %s that a cluster may set: choose from %s", name, kind, strings.Join(slices.Sorted(maps.Keys(known)), ", "))
			case parsed.Minor() < feature.Since:
				return fmt.Errorf("%s needs Kubernetes 1.%d, and the cluster has %s: upgrade it first, or leave that out", name, feature.Since, kubernetes)
			case wanted[name] && feature.Needs != "" && !f.FeatureGates[feature.Needs]:
				return fmt.Errorf("%s needs the gate %s: turn that on too", name, feature.Needs)
			}
		}
		return nil
	}
	return cmp.Or(check("a feature gate", f.FeatureGates, FeatureGates()), check("an API group", f.APIGroups, APIGroups()),
		check("an admission plugin", f.AdmissionPlugins, AdmissionPlugins()))
}

// OIDC lets people sign in to a cluster with an OpenID Connect provider. The cluster knows each user and group with the prefix "oidc:".
type OIDC struct {
	// Issuer is the provider's URL, exactly as its tokens have it.
	// +kubebuilder:validation:MaxLength=256
	Issuer string `json:"issuer"`
	// ClientID is the audience that a token must have.
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=256
	ClientID string `json:"clientID"`
	// CA is the authority of the provider's certificate, in PEM. Unset, the system's are trusted.
	// +kubebuilder:validation:MaxLength=16384
	// +optional
	CA string `json:"ca,omitempty"`
	// UsernameClaim names the user. Unset, it is sub.
	// +kubebuilder:validation:MaxLength=256
	// +optional
	UsernameClaim string `json:"usernameClaim,omitempty"`
	// GroupsClaim lists the user's groups. Unset, it is groups.
	// +kubebuilder:validation:MaxLength=256
	// +optional
	GroupsClaim string `json:"groupsClaim,omitempty"`
}
