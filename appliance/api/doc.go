// Package api holds the types of Berth's control API: the objects of group socialweb.computer/v1alpha1,
// and the bodies of the routes under /berth/v1. It is a portable leaf.
//
// +kubebuilder:object:generate=true
// +groupName=socialweb.computer
// +versionName=v1alpha1
package api

import (
	"embed"
	"io/fs"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// The API group and version of Berth's objects.
const (
	Group   = "socialweb.computer"
	Version = "v1alpha1"
)

//go:embed crds/*.yaml
var crds embed.FS

// Definitions returns the CustomResourceDefinitions that `make generate` wrote, as crds/*.yaml.
func Definitions() fs.FS { return crds }

// NewScheme returns a scheme that knows Berth's kinds.
func NewScheme() *runtime.Scheme {
	scheme, version := runtime.NewScheme(), schema.GroupVersion{Group: Group, Version: Version}
	scheme.AddKnownTypes(version, &Cluster{}, &ClusterList{})
	scheme.AddKnownTypes(version, &MarketBidder{}, &MarketBidderList{}, &MarketRequester{}, &MarketRequesterList{}, &ComputeContract{}, &ComputeContractList{})
	scheme.AddKnownTypes(version, &MarketNetwork{}, &MarketNetworkList{})
	scheme.AddKnownTypes(version, &NodeClaim{}, &NodeClaimList{}, &ClusterLink{}, &ClusterLinkList{})
	scheme.AddKnownTypes(version, &Gateway{}, &GatewayList{}, &SshGateway{}, &SshGatewayList{})
	metav1.AddToGroupVersion(scheme, version)
	return scheme
}
