//go:build linux

package trade

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/endpoint"
	"github.com/berth/berth/appliance/internal/trade/probe"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/netns"
)

// inspectionTimeout lets a listing or a check outlast one peer that is away, and a second one behind it.
const inspectionTimeout = 40 * time.Second

// Inspector answers `berth market offers` and `berth market check`.
type Inspector struct {
	*Launcher
	Objects client.Reader
	Config  func() *config.Config
	Network interface{ Host() netns.Host }
}

// Offers lists the bidders that a running requester finds. It is named as namespace/name.
func (i Inspector) Offers(ctx context.Context, name string) (api.OfferList, error) {
	ctx, cancel := context.WithTimeout(ctx, inspectionTimeout)
	defer cancel()
	for _, in := range i.Registry.List() {
		if in.requester != nil && in.key.String() == name {
			return in.requester.Offers(atproto.Optional(ctx)), nil
		}
	}
	return api.OfferList{}, apierrors.NewBadRequest(fmt.Sprintf("the requester %.200s is not running: `berth market check` says why", name))
}

// Check tests the apps that have a name or a namespace/name, or all of them for "". It leaves out those that use a tenant's grant.
func (i Inspector) Check(ctx context.Context, name string) (list api.AppCheckList, err error) {
	ctx, cancel := context.WithTimeout(ctx, inspectionTimeout)
	defer cancel()
	var bidders api.MarketBidderList
	var requesters api.MarketRequesterList
	if err := errors.Join(i.Objects.List(ctx, &bidders), i.Objects.List(ctx, &requesters)); err != nil {
		return list, fmt.Errorf("list the bidders and requesters: %w", err)
	}
	var apps []inspected
	for n := range bidders.Items {
		b := &bidders.Items[n]
		apps = append(apps, inspected{key: bidderKey(b), spec: b.Spec.MarketAppSpec, status: b.Status.MarketAppStatus})
	}
	for _, r := range requesters.Items {
		apps = append(apps, inspected{key: requesterKey(r.Namespace, r.Name), spec: r.Spec.MarketAppSpec, status: r.Status})
	}
	apps = slices.DeleteFunc(apps, func(a inspected) bool { return !operatorsOwn(a.key, a.spec, name) })
	if len(apps) == 0 {
		return list, apierrors.NewBadRequest("there is no such bidder or requester: add an account under market: in the configuration, or see `berth market status`")
	}
	list.Items = make([]api.AppCheck, len(apps))
	var checking sync.WaitGroup
	for n, a := range apps {
		checking.Go(func() { list.Items[n] = i.check(ctx, a) })
	}
	checking.Wait()
	return list, nil
}

// inspected is an app as its object has it.
type inspected struct {
	key    appKey
	spec   api.MarketAppSpec
	status api.MarketAppStatus
}

func (i Inspector) check(ctx context.Context, a inspected) api.AppCheck {
	result := api.AppCheck{App: a.key.String(), Kind: a.key.kind, Checks: []api.Check{}}
	in := i.Registry.Get(a.key)
	switch {
	case a.spec.Stopped:
		result.Notes = []string{"it is stopped, so nothing was tested"}
		return result
	case in == nil:
		cause := errors.New("it is not running: " + cmp.Or(a.status.Message, "it has yet to start"))
		result.Checks = []api.Check{i.checkLogin(ctx, a), probe.Check("start", "", probe.Failure(cause, "Berth tries again by itself, and at once after `berth config apply`"))}
		return result
	case a.spec.Suspend:
		result.Notes = []string{"it is suspended, so it makes no new contracts"}
	}
	// A bidder that only the lack of KVM suspends fails that check, and has no listing to fail another.
	result.Checks = probe.Run(ctx, in.App, in.bidder != nil && !in.Spec.Suspend)
	if in.bidder != nil && !a.spec.Suspend {
		result.Checks = append(result.Checks, in.checkKVM())
	}
	result.Notes = append(result.Notes, i.limitations(in)...)
	return result
}

// checkLogin tells a wrong account from the other causes that keep an app from starting.
func (i Inspector) checkLogin(ctx context.Context, a inspected) api.Check {
	network, err := endpoint.Dial(a.spec.Network, a.spec.Account.PDS)
	if err != nil {
		return probe.Check("account", "", err)
	}
	defer network.Close()
	network.Share(i.Endpoints.Limits)
	session, err := i.logIn(ctx, &instance{key: a.key}, network, a.spec.Account)
	switch {
	case atproto.Refused(err):
		return probe.Check("account", "", probe.Failure(err, "check the handle, and give an app password of that account"))
	case err != nil:
		return probe.Check("account", "", probe.Failure(err, "check that this machine reaches the account's PDS and the directory of DIDs"))
	}
	return probe.Check("account", fmt.Sprintf("%s can log in as %s", a.spec.Account.Handle, session.DID), nil)
}

func (in *instance) checkKVM() api.Check {
	switch {
	case in.Spec.Suspend:
		return probe.Check("kvm", "", errors.New(cmp.Or(in.notice, "the bidder is being deleted")))
	case in.accelerator == qemu.KVM:
		return probe.Check("kvm", "a guest boots under it", nil)
	}
	return probe.Check("kvm", in.notice, nil)
}

// limitations says what an app cannot do for want of a public address.
func (i Inspector) limitations(in *instance) (notes []string) {
	switch overIroh := market.IsIroh(in.Origin); {
	case in.bidder != nil && overIroh:
		return []string{"its token keys are served by iroh alone, so a requester without dumbpipe cannot check a guest's token, and gives it no secrets: " +
			"to serve such requesters, give it endpoint.url or endpoint.dispatcher"}
	case in.bidder != nil:
		return nil
	case in.Origin == "":
		return []string{"without an endpoint it can pass no secrets and rent no nodes: set endpoint.iroh, which needs no name or open port"}
	case overIroh:
		notes = append(notes, "other implementations call a requester only by https, so this one hears from their bidders by its streams and by polling, which is slower")
	}
	// The guests of a private market reach its machines at their private addresses.
	// Only on a private market's own machine is the guests' fence open to the link.
	if access := in.Spec.Network; (access.IngressHost == "" || access.Dispatcher != "") && !i.linkIsPublic() {
		notes = append(notes, "it can rent VMs, but a rented node could not join its cluster, since this machine's link has no public address: "+
			"set links.relay, or forward links.port to this machine and put the router's address in links.addresses")
	}
	return notes
}

func (i Inspector) linkIsPublic() bool {
	links := i.Config().Links
	if len(links.Addresses) == 0 {
		return links.Relay != "" || len(i.Network.Host().Public()) > 0
	}
	return links.Relay != "" || slices.ContainsFunc(links.Addresses, func(text string) bool {
		address, err := netip.ParseAddr(text)
		return err == nil && netns.IsPublic(address)
	})
}
