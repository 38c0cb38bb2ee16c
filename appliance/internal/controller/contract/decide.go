//go:build linux

package contract

import (
	"cmp"
	"fmt"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
)

// statusWithoutRequester decides the status of an open contract whose requester is not running. requester may be nil.
func statusWithoutRequester(c *api.ComputeContract, requester *api.MarketRequester) (api.ContractPhase, string) {
	ending, unchanged := c.Spec.Release || c.DeletionTimestamp != nil, cmp.Or(c.Status.Phase, api.ContractPending)
	// A guest may exist once a request was published, and when the contract is to release an adopted one.
	mayHaveGuest := c.Status.Round.Number != 0 || c.Status.Contract.Receipt.URI != "" || c.Spec.Adopt != "" && c.Spec.Release
	switch {
	case ending && !mayHaveGuest:
		return api.ContractReleased, "released"
	case ending && requester == nil:
		return api.ContractFailed, "the requester is gone, so the release is not confirmed: a guest may run until its contract expires"
	case requester == nil:
		return unchanged, fmt.Sprintf("there is no MarketRequester %s in this namespace", c.Spec.Requester)
	}
	return unchanged, app.Brief("waiting for the requester: " + requester.Status.Message)
}

type action int

const (
	keep action = iota
	removeFinalizer
	deleteObject
)

// afterFinish decides what happens to the object of a finished contract.
func afterFinish(c *api.ComputeContract, now time.Time) (_ action, requeueAfter time.Duration) {
	ttl, finished := c.Spec.TTLSecondsAfterFinished, c.Status.Contract.FinishedAt
	switch {
	case c.DeletionTimestamp != nil:
		return removeFinalizer, 0
	case ttl == nil || finished == nil:
		return keep, 0
	}
	if left := finished.Add(time.Duration(*ttl) * time.Second).Sub(now); left > 0 {
		return keep, left
	}
	return deleteObject, 0
}
