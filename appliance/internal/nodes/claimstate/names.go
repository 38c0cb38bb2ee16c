package claimstate

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"

	"github.com/berth/berth/appliance/api"
)

// A cluster's key in these names is its instance id.

// NodeName returns the name of a cluster's node with a number.
func NodeName(key string, number int) string { return fmt.Sprintf("%s-node%d", key, number) }

// Audience is what a guest's workload token must be for, to join as a node.
func Audience(key, node string) string { return "api://socialweb-node?actx=" + key + "/" + node }

// ProviderID is a node's spec.providerID.
func ProviderID(key, node string) string { return "socialweb://" + key + "/" + node }

// Group returns the name of the group of a cluster's contracts.
func Group(namespace, key string) string { return "nodes-" + digest(namespace+"/"+key, 20) }

// Place returns a claim's group, entry and contract. A claim that is made again under its name gets another entry.
func Place(claim *api.NodeClaim, key string) api.Infra {
	group := Group(claim.Namespace, key)
	entry := "node-" + digest(cmp.Or(string(claim.UID), claim.Namespace+"/"+claim.Name), 12)
	return api.Infra{Group: group, Entry: entry, Contract: "infra-" + group + "-" + entry}
}

func digest(text string, digits int) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])[:digits]
}
