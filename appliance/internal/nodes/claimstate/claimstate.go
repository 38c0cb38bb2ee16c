// Package claimstate decides what a NodeClaim's status becomes. It does no I/O: package nodeclaim observes the facts
// and acts on the result.
package claimstate

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
)

const (
	// NotReadyLimit is how long a node that was ready may be silent before it is replaced.
	NotReadyLimit = time.Minute
	// SettleLimit is how long a deleted claim waits for its contract to finish.
	SettleLimit = 2 * time.Minute
	// expiryGrace is how long after the end of its contract a bidder ends a guest.
	expiryGrace = 10 * time.Minute
)

// End gives a claim a last phase, unless it has one.
func End(status *api.NodeClaimStatus, phase api.ClaimPhase, message string, now time.Time) {
	if !status.Phase.Ended() {
		status.Phase, status.Message, status.EndedAt = phase, message, stamp(now)
		status.Ready, status.LinkUp, status.Warning, status.Draining, status.ReplacedAt = false, false, "", "", nil
	}
}

func stamp(now time.Time) *metav1.Time { return new(metav1.NewTime(now.Truncate(time.Second))) }

// Requested notes that a claim's contract was made.
func Requested(claim *api.NodeClaim) {
	claim.Status.Phase, claim.Status.Message = api.ClaimBidding, "publishing the request"
	if claim.Spec.AdoptJoinedNode {
		claim.Status.Phase, claim.Status.Message = api.ClaimAdopting, "looking for the node's contract"
	}
}

// Follow brings a claim up to date with its contract's status.
func Follow(claim *api.NodeClaim, contract api.ComputeContractStatus, now time.Time) {
	status := &claim.Status
	if status.Phase.Ended() {
		return
	}
	if claim.Phase() == api.ClaimPending {
		// A crash came between creating the contract and saving the claim.
		Requested(claim)
	}
	status.Contract, status.FQDN = *contract.Contract.DeepCopy(), contract.Contract.VMAddress
	if contract.Grant.Issuer != "" {
		status.Grant = contract.Grant
		status.Grant.Audience = Audience(status.Instance, claim.Name)
	}
	switch end := contract.Contract.Termination; {
	case contract.Phase == api.ContractFailed:
		End(status, api.ClaimFailed, contract.Message, now)
	case contract.Phase == api.ContractReleasing && contract.Contract.Failure != "":
		// The release may take long at a bidder that vanished, and the pods should not wait for it.
		End(status, api.ClaimFailed, contract.Contract.Failure, now)
	case contract.Phase == api.ContractReleased && end != nil && end.Reason != deletedOnRequest:
		End(status, api.ClaimLost, describeEnd(end), now)
	case contract.Phase == api.ContractReleased:
		End(status, api.ClaimReleased, contract.Message, now)
	case status.ExpiresAt != nil && now.Sub(status.ExpiresAt.Time) > expiryGrace:
		// A bidder that has vanished reports no end, and the session cap gate would stay shut.
		End(status, api.ClaimReleased, "its contract has expired", now)
	case status.Phase == api.ClaimJoining || status.Phase == api.ClaimRunning:
	case contract.Phase == api.ContractHeld && claim.Spec.AdoptJoinedNode:
		status.Phase, status.Message, status.JoinedAt = api.ClaimRunning, "adopted", stamp(now)
	case contract.Phase == api.ContractHeld && contract.SecretsFetchedAt != nil:
		status.Phase, status.Message = api.ClaimJoining, "waiting for the guest to join"
	case contract.Phase == api.ContractHeld:
		status.Phase, status.Message = api.ClaimProvisioning, "waiting for the guest to fetch its bundle"
	case contract.Phase != api.ContractRequesting:
		status.Message = cmp.Or(contract.Message, status.Message)
	case claim.Spec.AdoptJoinedNode:
		status.Phase, status.Message = api.ClaimAdopting, contract.Message
	case contract.Contract.Accept.URI != "":
		status.Phase, status.Message = api.ClaimProvisioning, contract.Message
	default:
		status.Phase, status.Message = api.ClaimBidding, contract.Message
	}
}

// AwaitOwnMachine brings the claim of someone's own machine up to date, until its token is used.
func AwaitOwnMachine(claim *api.NodeClaim, joined bool, now time.Time) {
	switch status := &claim.Status; {
	case status.Phase != api.ClaimPending:
	case joined:
		status.Phase, status.ExpiresAt = api.ClaimJoining, nil
	case status.ExpiresAt != nil && now.After(status.ExpiresAt.Time):
		End(status, api.ClaimFailed, "its join token expired unused", now)
	default:
		status.Message = "waiting for `berth node join` on the machine"
	}
}

// ContractEnd completes the words "until" or "at" in a message.
func ContractEnd(claim *api.NodeClaim) string {
	if claim.Status.ExpiresAt == nil {
		return "its contract ends"
	}
	return claim.Status.ExpiresAt.UTC().Format(time.RFC3339)
}

// deletedOnRequest is the end that the requester asked for, which is no fault of the bidder's.
const deletedOnRequest = "deleted_on_request"

func describeEnd(end *api.Termination) string {
	code := ""
	if end.ExitCode != nil {
		code = fmt.Sprintf(", exit code %d", *end.ExitCode)
	}
	return fmt.Sprintf("the guest ended: %s%s, at %s", end.Reason, code, end.At.UTC().Format(time.RFC3339))
}

// Node is what a cluster says of a claim's node.
type Node struct {
	// Listed is true if the Node exists, Reported once its kubelet has written to it, and Ready while it takes pods.
	Listed, Reported, Ready bool
	// Waited is how long the node has not been ready, less any time in which it could not reach the cluster through no fault of its own.
	Waited time.Duration
	// Returning is true until the node has worked under this daemon. Its guest may be booting after the same restart.
	Returning bool
}

// Observe brings a claim up to date with its Node. joinLimit bounds the time to its first readiness, and to its return.
// A node that holds a volume is never given up here.
// It returns an error for a Node that should not be there yet.
func Observe(claim *api.NodeClaim, node Node, joinLimit time.Duration, now time.Time) error {
	status := &claim.Status
	switch {
	case status.Phase.Ended() || status.Phase == api.ClaimAdopting:
		return nil
	case status.Phase != api.ClaimJoining && status.Phase != api.ClaimRunning:
		if node.Listed && !claim.Spec.AdoptJoinedNode {
			return fmt.Errorf("the cluster lists a Node %s, and its claim is only %s", claim.Name, claim.Phase())
		}
		return nil
	case status.Phase == api.ClaimRunning && !node.Listed && claim.HoldsVolumes():
		// The Node of a claim that is Joining is made again.
		status.Phase = api.ClaimJoining
	case status.Phase == api.ClaimRunning && !node.Listed:
		End(status, api.ClaimReleased, "its Node was deleted", now)
		return nil
	case status.Phase == api.ClaimJoining && node.Reported:
		status.Phase, status.JoinedAt = api.ClaimRunning, cmp.Or(status.JoinedAt, stamp(now))
	}
	limit := NotReadyLimit
	if status.ReadyAt == nil {
		limit = joinLimit
	} else if node.Returning {
		limit = max(limit, joinLimit)
	}
	switch status.Ready = node.Ready; {
	case node.Ready:
		status.ReadyAt, status.ReplacedAt = cmp.Or(status.ReadyAt, stamp(now)), nil
	case claim.Spec.OwnMachine, node.Waited < limit && status.ReplacedAt == nil:
	case claim.HoldsVolumes():
		status.ReplacedAt = cmp.Or(status.ReplacedAt, stamp(now))
	case status.ReplacedAt != nil:
		End(status, api.ClaimLost, "the node is not ready, and holds no volume any more", now)
	case status.ReadyAt != nil:
		End(status, api.ClaimLost, fmt.Sprintf("the node was not ready for %s", limit), now)
	default:
		End(status, api.ClaimFailed, fmt.Sprintf("the node was not ready within %s (%s)", joinLimit, status.Message), now)
	}
	return nil
}

// Entry returns what a claim wants of the market.
func Entry(claim *api.NodeClaim) api.EntryState {
	switch {
	case !claim.Live():
		return api.EntryReleased
	case claim.Phase() == api.ClaimPending:
		return api.EntryStaged
	}
	return api.EntryRequested
}

// A Settlement is the outcome of giving a claim's contract back.
type Settlement struct {
	// Done is false while the contract is still waited for.
	Done    bool
	Phase   api.ClaimPhase
	Message string
}

// Settle says how a deleted claim ends. contract is nil if there is none.
func Settle(claim *api.NodeClaim, contract *api.ComputeContract, now time.Time) Settlement {
	failed := func(format string, args ...any) Settlement {
		return Settlement{Done: true, Phase: api.ClaimFailed, Message: fmt.Sprintf(format, args...)}
	}
	switch {
	case contract == nil, contract.Status.Phase == api.ContractReleased,
		contract.Status.Phase == api.ContractFailed && (contract.Status.Contract.Receipt.URI == "" || contract.Status.Contract.Termination != nil):
		return Settlement{Done: true, Phase: api.ClaimReleased, Message: "released"}
	case contract.Status.Phase == api.ContractFailed:
		return failed("the release is not confirmed: %s", contract.Status.Message)
	case claim.Status.Phase == api.ClaimFailed || claim.Status.Phase == api.ClaimLost:
		return failed("the release is not confirmed: contract %s keeps trying", contract.Name)
	case now.Sub(claim.DeletionTimestamp.Time) >= SettleLimit:
		return failed("the release is not confirmed within %s: contract %s keeps trying", SettleLimit, contract.Name)
	}
	return Settlement{Message: "releasing: " + contract.Status.Message}
}

// Blamed returns the bidder that an ended claim counts against, or "".
func Blamed(claim *api.NodeClaim) string {
	if phase := claim.Status.Phase; phase != api.ClaimFailed && phase != api.ClaimLost || claim.Spec.AdoptJoinedNode && claim.Status.JoinedAt == nil {
		return ""
	}
	return claim.Status.Contract.Winner
}

// Summary is what a cluster's status says about its nodes.
type Summary struct {
	Nodes      api.ClusterNodes
	Volumes    []api.ClusterVolume
	Expiry     *int64
	Conditions []metav1.Condition
	// ReleaseError is what keeps a stopped or deleted cluster from releasing them, or empty.
	ReleaseError string
}

// Expiry returns a cluster's nodeExpiry: the earliest end among its nodes that are neither draining nor replaced, zero for never and nil for unknown.
func Expiry(claims []*api.NodeClaim) *int64 {
	var first int64
	for _, claim := range claims {
		switch at := claim.Status.ExpiresAt; {
		case !claim.Live() || claim.Phase() != api.ClaimRunning || claim.Status.Draining != "" || claim.Status.ReplacedAt != nil || claim.Spec.OwnMachine:
		case at == nil:
			return nil
		case first == 0 || at.Unix() < first:
			first = at.Unix()
		}
	}
	return &first
}

// NodeName returns the name of a cluster's node with a number.
func NodeName(instance string, number int) string { return fmt.Sprintf("%s-node%d", instance, number) }

// Audience is what a guest's workload token must be for, to join as a node.
func Audience(instance, node string) string {
	return "api://socialweb-node?actx=" + instance + "/" + node
}

// ProviderID is a node's spec.providerID.
func ProviderID(instance, node string) string { return "socialweb://" + instance + "/" + node }

// Group returns the name of the group of a cluster's contracts.
func Group(namespace, instance string) string { return "nodes-" + digest(namespace+"/"+instance, 20) }

// Place returns a claim's group, entry and contract. A claim that is made again under its name gets another entry.
func Place(claim *api.NodeClaim, instance string) api.Infra {
	group := Group(claim.Namespace, instance)
	entry := "node-" + digest(cmp.Or(string(claim.UID), claim.Namespace+"/"+claim.Name), 12)
	return api.Infra{Group: group, Entry: entry, Contract: "infra-" + group + "-" + entry}
}

func digest(text string, digits int) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])[:digits]
}
