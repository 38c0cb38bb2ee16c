//go:build linux

package nodeclaim

import (
	"errors"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/nodestest"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/records"
)

// A given is a cluster with one rented node that is ready, which each row of a table changes.
type given struct {
	*inventory.Snapshot
	claim     *api.NodeClaim
	contract  *api.ComputeContract
	requester *api.MarketRequester
}

func check[T comparable](t *testing.T, decide func(*given) T, rows map[string]row[T]) {
	t.Helper()
	for name, row := range rows {
		s, _ := nodestest.Snapshot(t)
		g := &given{Snapshot: s, claim: nodestest.AddNode(s, "a", false), contract: new(api.ComputeContract), requester: nodestest.Requester()}
		row.edit(g)
		if got := decide(g); got != row.want {
			t.Errorf("%s: got %v, want %v", name, got, row.want)
		}
	}
}

type row[T any] struct {
	edit func(*given)
	want T
}

func unchanged(*given) {}

func (g *given) editRecord(edit func(*records.Node)) {
	node := g.Records["a"]
	edit(&node)
	g.Records["a"] = node
}

func (g *given) makeOwn() {
	g.claim.Spec.OwnMachine = true
	g.editRecord(func(n *records.Node) { n.TokenSum, n.Contract = []byte("sum"), "" })
}

func (g *given) ago(span time.Duration) *metav1.Time { return new(metav1.NewTime(g.Now.Add(-span))) }

// opening returns the first words of a message.
func opening(message string, words int) string {
	all := strings.Fields(message)
	return strings.Join(all[:min(len(all), words)], " ")
}

func TestNextStep(t *testing.T) {
	pending := func(g *given) { g.claim.Status.Phase, g.contract = api.ClaimPending, nil }
	check(t, func(g *given) step { return nextStep(g.Snapshot, g.claim, g.contract) }, map[string]row[step]{
		"a new claim":                    {pending, rentMachine},
		"a new claim for a joined node":  {func(g *given) { pending(g); g.claim.Spec.AdoptJoinedNode = true }, adoptMachine},
		"an own machine":                 {func(g *given) { pending(g); g.makeOwn() }, awaitOwnMachine},
		"a contract":                     {unchanged, followContract},
		"a contract from before a crash": {func(g *given) { g.claim.Status.Phase = api.ClaimPending }, followContract},
		"a deleted contract":             {func(g *given) { g.contract = nil }, endWithoutContract},
		"no record":                      {func(g *given) { clear(g.Records) }, endWithoutRecord},
	})
}

func TestUnwanted(t *testing.T) {
	release := func(which inventory.Release, volumes int32, own bool) func(*given) {
		return func(g *given) { g.Release, g.claim.Status.VolumeCount, g.claim.Spec.OwnMachine = which, volumes, own }
	}
	check(t, func(g *given) bool { return unwanted(g.Snapshot, g.claim) }, map[string]row[bool]{
		"a running node":               {unchanged, false},
		"a new claim":                  {func(g *given) { g.claim.Status = api.NodeClaimStatus{} }, false},
		"another instance's":           {func(g *given) { g.claim.Status.Instance = "earlier" }, true},
		"a stop":                       {release(inventory.ReleaseRentedWithoutVolumes, 0, false), true},
		"a stop, with a volume":        {release(inventory.ReleaseRentedWithoutVolumes, 1, false), false},
		"a stop, an own machine":       {release(inventory.ReleaseRentedWithoutVolumes, 0, true), false},
		"a revocation, with a volume":  {release(inventory.ReleaseRented, 1, false), true},
		"a revocation, an own machine": {release(inventory.ReleaseRented, 0, true), false},
		"a deletion, an own machine":   {release(inventory.ReleaseAll, 0, true), true},
		"one that has just ended":      {func(g *given) { g.claim.Status.EndedAt = g.ago(time.Second) }, false},
		"one that ended long ago":      {func(g *given) { g.claim.Status.EndedAt = g.ago(time.Duration(g.Config.BidderPause)) }, true},
	})
}

func TestInProgress(t *testing.T) {
	check(t, func(g *given) bool { return inProgress(g.Snapshot, g.claim) }, map[string]row[bool]{
		"ready":               {unchanged, false},
		"not ready":           {func(g *given) { g.claim.Status.Ready = false }, true},
		"draining":            {func(g *given) { g.claim.Status.Draining = api.DrainScaleIn }, true},
		"an own machine":      {func(g *given) { g.claim.Status.Ready = false; g.makeOwn() }, false},
		"kept for its volume": {func(g *given) { g.claim.Status = api.NodeClaimStatus{VolumeCount: 1, ReplacedAt: g.ago(0)} }, false},
	})
}

func TestWhyInvalid(t *testing.T) {
	check(t, func(g *given) string { return opening(whyInvalid(g.Snapshot, g.claim), 4) }, map[string]row[string]{
		"a free name":               {func(g *given) { clear(g.Records) }, ""},
		"an own machine":            {(*given).makeOwn, ""},
		"an adoption":               {func(g *given) { g.claim.Spec.AdoptJoinedNode = true }, ""},
		"beyond the quota":          {func(g *given) { g.Quota.Limits.ClaimsPerCluster = 0 }, "a cluster has at"},
		"an own machine, no token":  {func(g *given) { g.claim.Spec.OwnMachine = true }, "the claim of your"},
		"nothing to adopt":          {func(g *given) { clear(g.Records); g.claim.Spec.AdoptJoinedNode = true }, "no node of this"},
		"the name of a rented node": {unchanged, "a machine is rented"},
	})
}

func TestWhyWait(t *testing.T) {
	check(t, func(g *given) string { return opening(whyWait(g.Snapshot, g.requester), 4) }, map[string]row[string]{
		"all is there":          {unchanged, ""},
		"no requester":          {func(g *given) { g.requester, g.NoRequester = nil, errors.New("none") }, "none"},
		"a full store":          {func(g *given) { g.Tenant.Store = nodestest.Full(true) }, opening(quota.ErrExceeded.Error(), 4)},
		"a cluster that sleeps": {func(g *given) { g.Tenant, g.Link.Phase = nil, api.LinkPending }, "waiting for the cluster's"},
		"a requester starts":    {func(g *given) { g.requester.Status.Phase = api.AppPending }, "waiting for the requester:"},
		"no endpoint":           {func(g *given) { g.requester.Status.Endpoint = "" }, "waiting for the requester"},
	})
}

func TestDeniedBidders(t *testing.T) {
	check(t, func(g *given) string {
		g.claim.Status.Contract.Winner = "winner"
		return strings.Join(deniedBidders(g.Snapshot, &api.NodeClaim{Spec: api.NodeClaimSpec{DenyBidderDIDs: []string{"named"}}}), " ")
	}, map[string]row[string]{
		"a node that works":    {unchanged, "named"},
		"a lost node":          {func(g *given) { g.claim.Status.Phase = api.ClaimLost }, "named winner"},
		"its claim is deleted": {func(g *given) { g.claim.Status.Phase, g.claim.DeletionTimestamp = api.ClaimLost, g.ago(0) }, "named"},
		"a replaced node":      {func(g *given) { g.claim.Status.ReplacedAt = g.ago(0) }, "named winner"},
		"replaced long ago":    {func(g *given) { g.claim.Status.ReplacedAt = g.ago(time.Duration(g.Config.BidderPause)) }, "named"},
	})
}

func TestDecideUnclaimed(t *testing.T) {
	type outcome struct{ adopt, release bool }
	wait, adopt, release := outcome{}, outcome{adopt: true}, outcome{release: true}
	decide := func(g *given) (o outcome) {
		o.adopt, o.release = decideUnclaimed(g.Snapshot, g.Records["a"])
		return o
	}
	silent := func(g *given) { clear(g.View.Nodes) }
	long := func(g *given) { nodestest.Elapse(g.Snapshot, unclaimedLimit, func() { decide(g) }) }
	check(t, decide, map[string]row[outcome]{
		"ready":                      {unchanged, adopt},
		"silent":                     {silent, wait},
		"silent for long":            {func(g *given) { silent(g); long(g) }, release},
		"silent, with a volume":      {func(g *given) { silent(g); g.View.LocalVolumes = []view.LocalVolume{{Node: "a"}}; long(g) }, adopt},
		"never joined":               {func(g *given) { g.editRecord(func(n *records.Node) { n.LinkKey = nil }) }, wait},
		"a cluster that is not read": {func(g *given) { g.View = nil; long(g) }, wait},
		"a stop":                     {func(g *given) { g.Release = inventory.ReleaseRentedWithoutVolumes }, release},
		"a stop, an own machine":     {func(g *given) { g.Release = inventory.ReleaseRentedWithoutVolumes; g.makeOwn() }, wait},
		"a deletion, an own machine": {func(g *given) { g.Release = inventory.ReleaseAll; g.makeOwn() }, release},
	})
}

func TestPolicy(t *testing.T) {
	check(t, func(g *given) string {
		name, _ := policy(g.Snapshot, g.requester)
		return name
	}, map[string]row[string]{
		"none":            {unchanged, "requester-tangled-vouch"},
		"the requester's": {func(g *given) { g.requester.Spec.Policy = "open" }, "open"},
		"the appliance's": {func(g *given) { g.requester.Spec.Policy, g.Config.Policy = "open", "mutuals" }, "mutuals"},
		"the gateway's":   {func(g *given) { g.Config.Policy, g.Quota.Options.Policy = "mutuals", "only-me" }, "only-me"},
	})
}

func TestMessage(t *testing.T) {
	notReady := func(g *given) { g.View.Nodes["a"] = view.Node{Complaint: "disk"} }
	drain := func(why api.Drain) func(*given) { return func(g *given) { g.claim.Status.Draining = why } }
	check(t, func(g *given) string { return opening(message(g.Snapshot, g.claim), 4) }, map[string]row[string]{
		"not joined":  {func(g *given) { clear(g.Records) }, "waiting for the guest"},
		"replaced":    {func(g *given) { notReady(g); g.claim.Status.ReplacedAt = g.ago(0) }, "not ready, so it"},
		"no link yet": {func(g *given) { g.claim.Status.LinkUp, g.claim.Status.JoinedAt = false, nil }, "waiting for its link"},
		"link down":   {func(g *given) { g.claim.Status.LinkUp = false }, "its link is down,"},
		"a scale-in":  {drain(api.DrainScaleIn), "draining, since it is"},
		"an expiry":   {drain(api.DrainExpiry), "draining, since its contract"},
		"an upgrade":  {drain(api.DrainUpgrade), "draining, since its successor"},
		"a step":      {func(g *given) { g.Reports["a"] = inventory.Report{Report: wire.Report{Step: "starting DNS"}} }, "starting DNS"},
		"never ready": {func(g *given) { notReady(g); g.claim.Status.ReadyAt = nil }, "waiting for the kubelet"},
		"not ready":   {notReady, "not ready: disk"},
		"all is well": {unchanged, "ready"},
	})
}
