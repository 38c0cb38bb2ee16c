package kube

import (
	"crypto/ecdsa"
	"fmt"
	"net/netip"
	"time"

	"github.com/berth/berth/components/pki"
)

// The addresses that every cluster has.
const (
	// AdvertiseAddress is where pods find the apiserver. It is never routed: each node holds it on its own loopback.
	AdvertiseAddress = "198.18.255.254"
	ServiceRange     = "10.43.0.0/16"
	PodRange         = "10.42.0.0/16"
	// PodRanges is how many nodes PodRange has room for.
	PodRanges = 256
	// kubeletPort is the same on every node.
	kubeletPort = 10250
)

// The class of the volumes on the appliance, their CSI driver, and the label of the nodes that can mount them.
const (
	VolumeClass  = "berth"
	VolumeDriver = "volumes.socialweb.computer"
	VolumesLabel = "node.socialweb.computer/volumes"
)

// The class of node-local volumes, and who makes them.
const (
	LocalClass       = "local"
	LocalProvisioner = "socialweb.computer/local"
)

// The class of the Ingresses that Berth serves, and its controller.
const (
	IngressClass      = "berth"
	IngressController = "socialweb.computer/ingress"
)

// OwnMachineLabel marks the nodes that are not rented. No node can set or remove it.
const OwnMachineLabel = "node-restriction.kubernetes.io/own-machine"

// How the apiserver knows a node.
const (
	NodeUserPrefix = "system:node:"
	NodesGroup     = "system:nodes"
)

// NodeRange returns the index-th part of PodRange.
func NodeRange(index int) netip.Prefix {
	address := netip.MustParsePrefix(PodRange).Addr().As4()
	address[2] = byte(index)
	return netip.PrefixFrom(netip.AddrFrom4(address), 24)
}

// CertifyNode returns a node's certificates as the apiserver's client and as the kubelet's server, in PEM.
// Neither has any name but the node's.
func (id *Identity) CertifyNode(node string, key *ecdsa.PublicKey, notAfter time.Time) (client, server []byte, err error) {
	leaf := pki.Leaf{Name: NodeUserPrefix + node, Groups: []string{NodesGroup}, NotAfter: notAfter}
	if client, err = id.ClientCA.Certify(leaf, key); err == nil {
		leaf.Hosts = []string{node}
		server, err = id.ClientCA.Certify(leaf, key)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("certify node %s: %w", node, err)
	}
	return client, server, nil
}
