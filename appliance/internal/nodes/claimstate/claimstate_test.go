package claimstate

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
)

func noon() time.Time { return time.Date(2030, 1, 2, 12, 0, 0, 0, time.UTC) }

func at(offset time.Duration) *metav1.Time { return new(metav1.NewTime(noon().Add(offset))) }

func claimIn(phase api.ClaimPhase) *api.NodeClaim {
	return &api.NodeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "key-node1"}, Status: api.NodeClaimStatus{Phase: phase, Message: "before", Instance: "key"}}
}

func TestFollow(t *testing.T) {
	type contract = api.ComputeContractStatus
	accepted := api.Contract{Accept: api.RecordRef{URI: "at://accept"}}
	ended := func(reason string, code *int64) contract {
		return contract{Phase: api.ContractReleased, Message: "gone", Contract: api.Contract{Termination: &api.Termination{Reason: reason, ExitCode: code, At: *at(0)}}}
	}
	for _, row := range []struct {
		from     api.ClaimPhase
		adopt    bool
		contract contract
		want     api.ClaimPhase
		message  string
	}{
		{api.ClaimBidding, false, contract{}, api.ClaimBidding, "before"},
		{api.ClaimBidding, false, contract{Phase: api.ContractPending, Message: "suspended"}, api.ClaimBidding, "suspended"},
		{api.ClaimProvisioning, false, contract{Phase: api.ContractReleasing}, api.ClaimProvisioning, "before"},
		{api.ClaimBidding, false, contract{Phase: api.ContractRequesting, Message: "asking"}, api.ClaimBidding, "asking"},
		{api.ClaimBidding, false, contract{Phase: api.ContractRequesting, Contract: accepted}, api.ClaimProvisioning, ""},
		{api.ClaimProvisioning, false, contract{Phase: api.ContractRequesting}, api.ClaimBidding, ""},
		{api.ClaimAdopting, true, contract{Phase: api.ContractRequesting, Contract: accepted}, api.ClaimAdopting, ""},
		{api.ClaimBidding, false, contract{Phase: api.ContractHeld}, api.ClaimProvisioning, "fetch its bundle"},
		{api.ClaimProvisioning, false, contract{Phase: api.ContractHeld, SecretsFetchedAt: at(0)}, api.ClaimJoining, "to join"},
		{api.ClaimAdopting, true, contract{Phase: api.ContractHeld}, api.ClaimRunning, "adopted"},

		{api.ClaimJoining, false, contract{Phase: api.ContractRequesting}, api.ClaimJoining, "before"},
		{api.ClaimRunning, false, contract{Phase: api.ContractHeld}, api.ClaimRunning, "before"},
		{api.ClaimRunning, false, contract{Phase: api.ContractReleasing}, api.ClaimRunning, "before"},

		{api.ClaimRunning, false, ended("vmm_exited", new(int64(137))), api.ClaimLost, "vmm_exited, exit code 137, at 2030-01-02T12:00:00Z"},
		{api.ClaimJoining, false, ended("expired", nil), api.ClaimLost, "expired, at 2030"},
		{api.ClaimRunning, false, ended("deleted_on_request", nil), api.ClaimReleased, "gone"},
		{api.ClaimRunning, false, contract{Phase: api.ContractReleased, Message: "released"}, api.ClaimReleased, "released"},
		{api.ClaimBidding, false, contract{Phase: api.ContractFailed, Message: "no bids"}, api.ClaimFailed, "no bids"},
		{api.ClaimProvisioning, false, contract{Phase: api.ContractReleasing, Contract: api.Contract{Failure: "did not report"}}, api.ClaimFailed, "did not report"},

		{api.ClaimFailed, false, contract{Phase: api.ContractHeld, SecretsFetchedAt: at(0)}, api.ClaimFailed, "before"},
		{api.ClaimLost, false, contract{Phase: api.ContractReleased}, api.ClaimLost, "before"},
		{api.ClaimReleased, false, ended("oom", nil), api.ClaimReleased, "before"},
	} {
		claim := claimIn(row.from)
		claim.Spec.AdoptJoinedNode = row.adopt
		Follow(claim, row.contract, noon())
		if got := claim.Status; got.Phase != row.want || !strings.Contains(got.Message, row.message) || (got.EndedAt != nil) != (row.want.Ended() && !row.from.Ended()) {
			t.Errorf("%s with a contract that is %q becomes %s (%s), want %s (%s)", row.from, row.contract.Phase, got.Phase, got.Message, row.want, row.message)
		}
	}
}

func TestFollowCopiesTheContract(t *testing.T) {
	claim := claimIn(api.ClaimPending)
	if Requested(claim); claim.Phase() != api.ClaimBidding {
		t.Errorf("a claim that was just requested is %s", claim.Phase())
	}
	receipt := api.RecordRef{URI: "at://receipt", CID: "bafy"}
	Follow(claim, api.ComputeContractStatus{Contract: api.Contract{Receipt: receipt, VMAddress: "ticket"}, Grant: api.Grant{Issuer: "https://bidder", Audience: "requester"}}, noon())
	if got := claim.Status; got.Contract.Receipt != receipt || got.FQDN != "ticket" || got.Grant.Audience != "api://socialweb-node?actx=key/key-node1" {
		t.Errorf("the status is %+v", got)
	}
	claim.Status.ExpiresAt = at(-expiryGrace - time.Second)
	if Follow(claim, api.ComputeContractStatus{Phase: api.ContractHeld}, noon()); claim.Phase() != api.ClaimReleased {
		t.Errorf("a claim whose contract has expired is %s", claim.Phase())
	}
	claim.Spec.AdoptJoinedNode = true
	if Requested(claim); claim.Phase() != api.ClaimAdopting {
		t.Errorf("an adoption that was just requested is %s", claim.Phase())
	}
}

func TestObserve(t *testing.T) {
	const limit = 4 * time.Minute
	for _, row := range []struct {
		from          api.ClaimPhase
		wasReady, own bool
		node          Node
		want          string
	}{
		{api.ClaimBidding, false, false, Node{}, "Bidding"},
		{api.ClaimProvisioning, false, false, Node{Listed: true}, "Provisioning error"},
		{api.ClaimAdopting, false, false, Node{Listed: true, Reported: true, Ready: true}, "Adopting"},
		{api.ClaimJoining, false, false, Node{Listed: true}, "Joining"},
		{api.ClaimJoining, false, false, Node{Listed: true, Reported: true}, "Running joined"},
		{api.ClaimJoining, false, false, Node{Listed: true, Reported: true, Ready: true}, "Running joined ready"},
		{api.ClaimJoining, false, false, Node{Waited: limit - 1}, "Joining"},
		{api.ClaimJoining, false, false, Node{Waited: limit}, "Failed"},
		{api.ClaimRunning, false, false, Node{Listed: true, Waited: NotReadyLimit}, "Running"},
		{api.ClaimRunning, true, false, Node{Listed: true, Waited: NotReadyLimit - 1}, "Running"},
		{api.ClaimRunning, true, false, Node{Listed: true, Waited: NotReadyLimit}, "Lost"},
		{api.ClaimRunning, true, true, Node{Listed: true, Waited: time.Hour}, "Running"},
		{api.ClaimRunning, true, false, Node{}, "Released"},
		{api.ClaimLost, true, false, Node{Listed: true, Ready: true}, "Lost"},
	} {
		claim := claimIn(row.from)
		if claim.Spec.OwnMachine = row.own; row.wasReady {
			claim.Status.ReadyAt = at(-time.Hour)
		}
		err := Observe(claim, row.node, limit, noon())
		got := string(claim.Phase())
		for i, holds := range []bool{err != nil, claim.Status.JoinedAt != nil, claim.Status.Ready} {
			if holds {
				got += []string{" error", " joined", " ready"}[i]
			}
		}
		if got != row.want {
			t.Errorf("%+v gives %q", row, got)
		}
	}
}

func TestSettle(t *testing.T) {
	contract := func(phase api.ContractPhase, receipt string, end *api.Termination) *api.ComputeContract {
		return &api.ComputeContract{ObjectMeta: metav1.ObjectMeta{Name: "infra-x"}, Status: api.ComputeContractStatus{
			Phase: phase, Contract: api.Contract{Receipt: api.RecordRef{URI: receipt}, Termination: end},
		}}
	}
	for _, row := range []struct {
		from     api.ClaimPhase
		waited   time.Duration
		contract *api.ComputeContract
		want     string
	}{
		{api.ClaimPending, 0, nil, "true Released"},
		{api.ClaimRunning, 0, contract(api.ContractReleased, "at://r", nil), "true Released"},
		{api.ClaimBidding, 0, contract(api.ContractFailed, "", nil), "true Released"},
		{api.ClaimFailed, 0, contract(api.ContractFailed, "at://r", &api.Termination{}), "true Released"},
		{api.ClaimRunning, 0, contract(api.ContractFailed, "at://r", nil), "true Failed the release is not confirmed"},
		{api.ClaimRunning, SettleLimit - 1, contract(api.ContractReleasing, "at://r", nil), "false  releasing"},
		{api.ClaimBidding, 0, contract(api.ContractRequesting, "", nil), "false  releasing"},
		{api.ClaimRunning, SettleLimit, contract(api.ContractReleasing, "at://r", nil), "true Failed the release is not confirmed within 2m0s: contract infra-x"},
		{api.ClaimLost, 0, contract(api.ContractReleasing, "at://r", nil), "true Failed the release is not confirmed: contract infra-x"},
		{api.ClaimFailed, 0, contract(api.ContractReleasing, "at://r", nil), "true Failed the release is not confirmed: contract infra-x"},
	} {
		claim := claimIn(row.from)
		claim.DeletionTimestamp = at(-row.waited)
		if s := Settle(claim, row.contract, noon()); !strings.HasPrefix(fmt.Sprintf("%t %s %s", s.Done, s.Phase, s.Message), row.want) {
			t.Errorf("%s after %s gives %+v, want %q", row.from, row.waited, s, row.want)
		}
	}
}

func TestEntryAndBlame(t *testing.T) {
	for phase, want := range map[api.ClaimPhase]string{
		"": "Staged ", api.ClaimPending: "Staged ", api.ClaimBidding: "Requested ", api.ClaimAdopting: "Requested ", api.ClaimProvisioning: "Requested ",
		api.ClaimJoining: "Requested ", api.ClaimRunning: "Requested ", api.ClaimFailed: "Released did:x", api.ClaimLost: "Released did:x", api.ClaimReleased: "Released ",
	} {
		claim := claimIn(phase)
		if claim.Status.Contract.Winner = "did:x"; fmt.Sprint(Entry(claim), " ", Blamed(claim)) != want {
			t.Errorf("%q is %s and blames %q, want %q", phase, Entry(claim), Blamed(claim), want)
		}
		if claim.DeletionTimestamp = at(0); Entry(claim) != api.EntryReleased {
			t.Errorf("a deleted claim that was %q is %s", phase, Entry(claim))
		}
	}
}

func TestExpiry(t *testing.T) {
	node := func(end *metav1.Time, change func(*api.NodeClaim)) *api.NodeClaim {
		claim := claimIn(api.ClaimRunning)
		if claim.Status.ExpiresAt = end; change != nil {
			change(claim)
		}
		return claim
	}
	late := node(at(time.Hour), nil)
	for name, row := range map[string]struct {
		claims []*api.NodeClaim
		want   any
	}{
		"no nodes":       {nil, int64(0)},
		"the earliest":   {[]*api.NodeClaim{late, node(at(time.Minute), nil)}, at(time.Minute).Unix()},
		"one unknown":    {[]*api.NodeClaim{late, node(nil, nil)}, nil},
		"an own machine": {[]*api.NodeClaim{node(nil, func(c *api.NodeClaim) { c.Spec.OwnMachine = true })}, int64(0)},
		"draining":       {[]*api.NodeClaim{late, node(at(0), func(c *api.NodeClaim) { c.Status.Draining = api.DrainExpiry })}, at(time.Hour).Unix()},
		"not yet a node": {[]*api.NodeClaim{node(nil, func(c *api.NodeClaim) { c.Status.Phase = api.ClaimBidding })}, int64(0)},
	} {
		var got any
		if expiry := Expiry(row.claims); expiry != nil {
			got = *expiry
		}
		if got != row.want {
			t.Errorf("%s: got %v, want %v", name, got, row.want)
		}
	}
}

func TestNames(t *testing.T) {
	first, again := claimIn(""), claimIn("")
	first.UID, again.UID = "one", "two"
	a, b := Place(first, "key"), Place(again, "key")
	// The digits are those of `printf default/key | sha256sum` and `printf one | sha256sum`.
	if a.Contract != "infra-nodes-e595e16008c12a795748-node-7692c3ad3540" || a.Group != b.Group || a.Entry == b.Entry {
		t.Errorf("two claims of one name have %+v and %+v", a, b)
	}
	if name := NodeName("0123456789abcdef", 1<<31-1); api.CheckName(name) != nil || !regexp.MustCompile(`^0123456789abcdef-node\d+$`).MatchString(name) {
		t.Errorf("a node is called %s", name)
	}
}
