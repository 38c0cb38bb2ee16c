//go:build linux

package nodeclaim

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller/localvolume"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/records"
)

// A step is what to do next with a live claim that is admitted.
type step int

const (
	rentMachine step = iota
	adoptMachine
	awaitOwnMachine
	followContract
	endWithoutRecord
	endWithoutContract
)

func nextStep(s *inventory.Snapshot, claim *api.NodeClaim, contract *api.ComputeContract) step {
	switch _, recorded := s.Records[claim.Name]; {
	case !recorded:
		return endWithoutRecord
	case claim.Spec.OwnMachine:
		return awaitOwnMachine
	case contract != nil:
		return followContract
	case claim.Phase() != api.ClaimPending:
		return endWithoutContract
	case claim.Spec.AdoptJoinedNode:
		return adoptMachine
	}
	return rentMachine
}

// unwanted reports whether a claim is to be deleted. One that has ended stays for as long as it excludes its bidder.
func unwanted(s *inventory.Snapshot, claim *api.NodeClaim) bool {
	switch {
	case s.Release == inventory.ReleaseAll || cmp.Or(claim.Status.Instance, s.Instance) != s.Instance:
		return true
	case keptThroughStop(s, claim):
		return false
	case s.Release != inventory.ReleaseNone && !claim.Spec.OwnMachine:
		return true
	}
	ended := claim.Status.EndedAt
	return ended != nil && s.Now.Sub(ended.Time) >= time.Duration(s.Config.BidderPause)
}

func keptThroughStop(s *inventory.Snapshot, claim *api.NodeClaim) bool {
	return s.Release == inventory.ReleaseRentedWithoutVolumes && claim.HoldsVolumes()
}

// inProgress reports whether a time limit runs for a claim. None does for a node that is only kept for its volumes.
func inProgress(s *inventory.Snapshot, claim *api.NodeClaim) bool {
	kept := keptThroughStop(s, claim) || claim.HoldsVolumes() && claim.Status.ReplacedAt != nil
	return !kept && (!claim.Status.Ready && !claim.Spec.OwnMachine || claim.Status.Draining != "")
}

// whyInvalid says why a new claim fails at once, or returns "".
func whyInvalid(s *inventory.Snapshot, claim *api.NodeClaim) string {
	switch node := s.Records[claim.Name]; {
	case slices.Index(s.Claims, claim) >= s.MaxClaims():
		return fmt.Sprintf("a cluster has at most %d claims: delete one", s.MaxClaims())
	case claim.Spec.OwnMachine != (node.TokenSum != nil):
		return "the claim of your own machine is made by `berth node token`"
	case claim.Spec.AdoptJoinedNode && node.LinkKey == nil:
		return "no node of this name has joined, so there is none to adopt"
	case !claim.Spec.AdoptJoinedNode && node.Contract != "":
		return "a machine is rented under this name already: choose another, or set adoptJoinedNode"
	}
	return ""
}

// whyWait says what a guest would still lack if it were rented now, or returns "". requester is nil if there is none.
func whyWait(s *inventory.Snapshot, requester *api.MarketRequester) string {
	switch {
	case requester == nil:
		return s.NoRequester.Error()
	case s.Tenant != nil && s.Tenant.Store.Full():
		// The guest could not get its Node, and its bidder would be blamed.
		return quota.ErrExceeded.Error() + ": the cluster has no room to store a Node, so delete some objects"
	case s.Link.Phase != api.LinkListening:
		return "waiting for the cluster's link: " + s.Link.Message
	case requester.Status.Phase != api.AppReady:
		return "waiting for the requester: " + requester.Status.Message
	case requester.Status.Endpoint == "":
		return fmt.Sprintf("waiting for the requester %s to have an endpoint, where the guest fetches its agent and its bundle: give it one", requester.Name)
	}
	return ""
}

// deniedBidders returns the bidders that a claim names, and those whose guests have failed this cluster lately.
func deniedBidders(s *inventory.Snapshot, claim *api.NodeClaim) []string {
	dids := slices.Clone(claim.Spec.DenyBidderDIDs)
	for _, other := range s.Claims {
		if did := claimstate.Blamed(other); did != "" && other.DeletionTimestamp == nil {
			dids = append(dids, did)
		}
		if at := other.Status.ReplacedAt; at != nil && s.Now.Sub(at.Time) < time.Duration(s.Config.BidderPause) && other.Status.Contract.Winner != "" {
			dids = append(dids, other.Status.Contract.Winner)
		}
	}
	slices.Sort(dids)
	return slices.Compact(dids)
}

// unclaimedLimit is how long a machine whose claim is lost may take to show that it still works.
const unclaimedLimit = 10 * time.Minute

// decideUnclaimed says what becomes of a node that has a record and no claim. If both results are false, it is waited for.
func decideUnclaimed(s *inventory.Snapshot, node records.Node) (adopt, release bool) {
	own, releasing := node.TokenSum != nil, s.Release != inventory.ReleaseNone
	switch {
	case s.Release == inventory.ReleaseAll || releasing && !own:
		return false, true
	case s.View == nil:
		return false, false
	case node.LinkKey != nil && !releasing && (s.View.Nodes[node.Name].Ready || !own && len(localvolume.OnlyOn(s.View, node.Name)) > 0):
		return true, false
	}
	return false, s.Lasted(inventory.Unclaimed, node.Name) >= unclaimedLimit
}
