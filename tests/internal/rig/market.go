//go:build linux

package rig

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/berth/berth/appliance/api"
)

// Market is what `market status` prints.
type Market struct {
	Bidders    []api.MarketBidder
	Requesters []api.MarketRequester
}

// AwaitMarket waits until look is content with the host's bidders and requesters.
func (h *Host) AwaitMarket(look func(Market) bool) (market Market) {
	h.T.Helper()
	Eventually(h.T, func() error {
		market = Market{}
		Check(h.T, json.Unmarshal([]byte(h.Berth("market", "status", "-o", "json")), &market))
		if !look(market) {
			return fmt.Errorf("the market is like this:\n%s", h.Berth("market", "status"))
		}
		return nil
	})
	return market
}

// Ready reports whether there are apps, and each is Ready under its newest spec.
func (m Market) Ready() bool {
	ready := len(m.Bidders)+len(m.Requesters) > 0
	for _, b := range m.Bidders {
		ready = ready && b.Status.Phase == api.AppReady && b.Status.ObservedGeneration == b.Generation
	}
	for _, r := range m.Requesters {
		ready = ready && r.Status.Phase == api.AppReady && r.Status.ObservedGeneration == r.Generation
	}
	return ready
}

// Idle reports whether the first bidder has all its capacity.
func (m Market) Idle() bool {
	status := m.Bidders[0].Status
	return len(status.Guests) == 0 && status.Free != nil && *status.Free == status.Capacity
}

// AwaitVM waits until look is content with a contract.
func (h *Host) AwaitVM(name string, look func(api.ComputeContractStatus) bool) (found api.ComputeContractStatus) {
	h.T.Helper()
	Eventually(h.T, func() error {
		var list api.ComputeContractList
		Check(h.T, json.Unmarshal([]byte(h.Berth("vm", "list", "-o", "json")), &list))
		for _, c := range list.Items {
			if c.Name == name {
				found = c.Status
			}
		}
		if !look(found) {
			return fmt.Errorf("VM %s is %s: %s", name, found.Phase, found.Message)
		}
		return nil
	})
	return found
}

// Rent rents a small VM, and returns its contract once it is Held. The command's own time-outs bound it,
// since a boot under emulation may outlast Patience.
func (h *Host) Rent(name string, flags ...string) api.ComputeContractStatus {
	h.T.Helper()
	var steps strings.Builder
	rent := h.Command(h.berth, append([]string{"vm", "rent", name, "--memory", "512M", "--bid-timeout", "2m", "--timeout", "15m"}, flags...)...)
	rent.Stdout, rent.Stderr = &steps, &steps
	h.Start(rent)
	if err := rent.Wait(); err != nil {
		h.T.Fatalf("vm rent: %v:\n%s", err, &steps)
	}
	h.T.Log(&steps)
	return h.AwaitVM(name, func(s api.ComputeContractStatus) bool { return s.Phase == api.ContractHeld })
}

// InGuest runs a command in a rented VM, and fails the test unless it prints what is wanted.
func (h *Host) InGuest(name, command, want string) {
	h.T.Helper()
	if got := strings.TrimSpace(h.Berth("vm", "ssh", name, "--", command)); got != want {
		h.T.Errorf("%s in %s printed %q, want %q", command, name, got, want)
	}
}
