//go:build linux

package app

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
)

// ErrNoRequester reports that the requester which a contract names is not running.
var ErrNoRequester = errors.New("the contract's requester is not running")

// State is what a controller observes of an app.
type State struct {
	// UpToDate is true if the app was started with its object's current spec and credential.
	Running, UpToDate bool
	// Suspended is true if the app makes no new contracts, for whatever reason.
	Suspended        bool
	Origin, Problems string
}

// ContractsOf lists the contracts that name a requester.
func ContractsOf(ctx context.Context, from client.Reader, requester client.Object) ([]api.ComputeContract, error) {
	var list api.ComputeContractList
	if err := from.List(ctx, &list, client.InNamespace(requester.GetNamespace())); err != nil {
		return nil, fmt.Errorf("list the contracts: %w", err)
	}
	return slices.DeleteFunc(list.Items, func(c api.ComputeContract) bool { return c.Spec.Requester != requester.GetName() }), nil
}
