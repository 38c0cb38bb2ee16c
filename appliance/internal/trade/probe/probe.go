//go:build linux

// Package probe tests a running bidder or requester by the same ways that its peers take to it.
package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
)

// Run makes all its checks at once, so that it takes as long as the slowest. listed says that requesters should find the app.
func Run(ctx context.Context, a *app.App, listed bool) []api.Check {
	p := prober{a}
	one := func(name string, test func(context.Context) (string, error)) func() []api.Check {
		return func() []api.Check {
			detail, err := test(ctx)
			return []api.Check{Check(name, detail, err)}
		}
	}
	steps := []func() []api.Check{one("account", p.account), one("trust", p.trust)}
	if listed {
		steps = append(steps, one("offering", p.offering))
	}
	steps = append(steps, func() []api.Check { return p.relays(ctx, listed) }, p.streams, one("endpoint", p.endpoint))
	results := make([][]api.Check, len(steps))
	var running sync.WaitGroup
	for i, step := range steps {
		running.Go(func() { results[i] = step() })
	}
	running.Wait()
	return slices.Concat(results...)
}

// Check is api.NewCheck for a text that may quote a stranger.
func Check(name, detail string, err error) api.Check {
	check := api.NewCheck(name, detail, err)
	check.Detail = app.Brief(check.Detail)
	return check
}

// Failure puts the way out after a cause, which is cut short enough to leave room for it.
func Failure(cause error, wayOut string) error {
	return fmt.Errorf("%.340s; %s", cause.Error(), wayOut)
}

type prober struct{ *app.App }

func (p prober) account(ctx context.Context) (string, error) {
	// This write goes by the limits of a bid, so it fails when those are held back, and takes nothing from the reserve.
	if err := p.RenewBinding(atproto.Optional(ctx)); atproto.Status(err) == http.StatusTooManyRequests || atproto.HeldBack(err) != nil {
		return "", Failure(err, "wait for the PDS's limit to pass, and keep other programs off this account")
	} else if atproto.Refused(err) {
		return "", Failure(err, "check that the account is active, and give it a new app password")
	} else if err != nil {
		return "", Failure(err, "check that this machine reaches the account's PDS")
	}
	return fmt.Sprintf("%s is logged in as %s, and can write", p.Spec.Account.Handle, p.DID), nil
}

func (p prober) trust(ctx context.Context) (string, error) {
	if problems := p.ReviewHandles(ctx); len(problems) > 0 {
		return "", errors.Join(problems...)
	}
	if policy := (trust.Policy{Name: p.Spec.Policy}); !policy.GoesByVouches() {
		return "it goes by the policy " + policy.Name, nil
	}
	vouched, err := trust.Vouched(ctx, p.Network, p.DID)
	switch {
	case err != nil:
		return "", Failure(err, "peers must be able to read the account's repo, so check the PDS that its DID document names")
	case len(vouched) == 0:
		return "it vouches for nobody yet: a deal needs `berth market trust add HANDLE`, or an operator's vouch", nil
	case len(vouched) == 1:
		return "it vouches for 1 account", nil
	}
	return fmt.Sprintf("it vouches for %d accounts", len(vouched)), nil
}

// offering reads the two records through the DID document, as a requester does.
func (p prober) offering(ctx context.Context) (string, error) {
	var offering market.Offering
	var heartbeat market.Heartbeat
	_, noOffering := p.Read(ctx, atproto.NewURI(p.DID, market.OfferingNSID, market.Self), &offering)
	_, noHeartbeat := p.Read(ctx, atproto.NewURI(p.DID, market.HeartbeatNSID, market.Self), &heartbeat)
	const republish = "stop any other bidder on this account, and send the daemon SIGHUP to publish it again"
	switch err := cmp.Or(noOffering, noHeartbeat); {
	case !atproto.Settled(err):
		return "", Failure(err, "requesters must be able to read the account's repo, so check the PDS that its DID document names")
	case err != nil:
		return "", Failure(err, republish)
	case !slices.Contains(offering.AppliesTo, market.VMNSID):
		return "", errors.New("the offering is withdrawn; " + republish)
	case p.Calls() && !slices.Contains(offering.Origins(), p.Origin):
		return "", errors.New("the offering does not list this bidder's endpoint; " + republish)
	case p.Now().Sub(atproto.ParseTime(heartbeat.CreatedAt)) > market.HeartbeatFresh:
		return "", fmt.Errorf("the last heartbeat is of %.40s, so requesters pass this bidder by; `berth market status` says why it writes none", heartbeat.CreatedAt)
	}
	return fmt.Sprintf("anyone can read it and a fresh heartbeat: up to %d CPUs and %.20s for one VM", offering.MaxCPUs, offering.MaxMem), nil
}

// relays has a check for each. Requesters join the relays' lists, so it is no failure to be missing from only some.
func (p prober) relays(ctx context.Context, listed bool) (checks []api.Check) {
	relays := p.Spec.Network.Relays
	if len(relays) == 0 {
		return []api.Check{Check("relay", "none is named, so bidders are found only through vouches: market.network or market.relays would name some", nil)}
	}
	lists, failures := make([][]string, len(relays)), make([]error, len(relays))
	var asking sync.WaitGroup
	for i, relay := range relays {
		asking.Go(func() { lists[i], failures[i] = p.ReposWith(ctx, relay, market.OfferingNSID) })
	}
	asking.Wait()
	for i, relay := range relays {
		detail, err := "", failures[i]
		switch {
		case atproto.KeepsNoList(err):
			detail, err = relay+" keeps no list of bidders", nil
		case err != nil:
			err = Failure(err, "if that lasts, name other relays in market.relays")
		case !listed:
			detail = fmt.Sprintf("%s answers, and its list of bidders has %d", relay, len(lists[i]))
		case slices.Contains(lists[i], p.DID):
			detail = relay + " lists this bidder"
		case slices.Contains(slices.Concat(lists...), p.DID):
			detail = relay + " does not list this bidder, but another relay does"
		default:
			err = fmt.Errorf("%s does not list this bidder; a new offering can take some minutes, and a PDS of your own must ask the relay to crawl it "+
				"(com.atproto.sync.requestCrawl)", relay)
		}
		checks = append(checks, Check("relay", detail, err))
	}
	return checks
}

func (p prober) streams() (checks []api.Check) {
	if !p.Follows() {
		return []api.Check{Check("stream", "none is followed, so it hears of records by calls and by polling", nil)}
	}
	streams := p.StreamErrors()
	for _, address := range slices.Sorted(maps.Keys(streams)) {
		err := streams[address]
		if err != nil {
			err = Failure(err, "if that lasts, name other streams in market.streams")
		}
		server, _, _ := strings.Cut(address, "/xrpc/")
		checks = append(checks, Check("stream", server+" is followed", err))
	}
	return checks
}

func (p prober) endpoint(ctx context.Context) (string, error) {
	if p.Origin == "" && p.Spec.Endpoint.Iroh {
		return "", errors.New("its iroh endpoint could not be opened: `berth market status` says why")
	} else if p.Origin == "" {
		return "there is none", nil
	}
	err := atproto.WithoutURL(p.callSelf(ctx))
	switch {
	case err == nil && market.IsIroh(p.Origin):
		return "a call by iroh arrived", nil
	case err == nil:
		return "a call to " + p.Origin + " arrived", nil
	case market.IsIroh(p.Origin):
		return "", Failure(fmt.Errorf("call by iroh: %w", err), "this machine must be able to reach iroh's relays on port 443; `berth doctor` checks dumbpipe")
	case errors.Is(err, atproto.ErrNotPublic):
		return "", Failure(fmt.Errorf("call %s: %w", p.Origin, err), "peers dial only public addresses, so point the name at one, or set endpoint.iroh")
	}
	return "", Failure(fmt.Errorf("call %s: %w", p.Origin, err),
		"check the name, its certificate and the port's forwarding, or set endpoint.iroh. Some routers do not loop a call back, so also try from outside")
}

// callSelf submits an empty event. Only this account's server takes the token, and so gets as far as refusing the event.
func (p prober) callSelf(ctx context.Context) error {
	if p.Calls() && p.Spec.SharedOrigin == "" {
		err := p.Call(ctx, p.Origin, p.DID, market.SubmitEvent, market.RecordInput{}, nil)
		if atproto.ErrorName(err) == "InvalidRequest" {
			return nil
		}
		return cmp.Or(err, errors.New("another server answers there"))
	}
	// The others take no such call, so any answer that is no failure of a proxy has to do.
	err := p.Server(p.Origin).Get(ctx, market.GetSecrets, nil, nil)
	if status := atproto.Status(err); status != 0 && status < http.StatusInternalServerError || atproto.ErrorName(err) == "MethodNotImplemented" {
		return nil
	}
	return err
}
