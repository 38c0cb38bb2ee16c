//go:build linux

package marketnetwork

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"slices"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/components/localmarket"
)

// didsOf returns those of the spec's apps that have an account and match.
func didsOf(network *api.MarketNetwork, match func(api.NetworkAppStatus) bool) (dids []string) {
	for _, app := range network.Status.Apps[:len(network.Spec.Apps)] {
		if app.DID != "" && match(app) {
			dids = append(dids, app.DID)
		}
	}
	return dids
}

// peersOf returns whom an app trades with: bidders and those who rent trust each other. An SshGateway rents through its gateway.
func peersOf(network *api.MarketNetwork, app api.NetworkAppStatus) []string {
	return didsOf(network, func(other api.NetworkAppStatus) bool {
		return other.Kind != api.KindSSHGateway && (other.Kind == api.KindBidder) != (app.Kind == api.KindBidder)
	})
}

// admissionOf lets in this machine's accounts that rent. The default policy admits whomever the gateway vouches for,
// which would give each invited bidder clusters here, so with remote apps the list alone decides.
func admissionOf(network *api.MarketNetwork, gateway api.NetworkApp) api.Admission {
	listOnly := gateway.Policy == "" && slices.ContainsFunc(network.Spec.Apps, func(app api.NetworkApp) bool { return app.Remote })
	admission := api.Admission{Policy: gateway.Policy, Accounts: didsOf(network, func(app api.NetworkAppStatus) bool {
		return !app.Remote && (app.Kind != api.KindBidder || listOnly)
	})}
	if listOnly {
		admission.Policy = "only-me"
	}
	return admission
}

// setSpec gives the object of the i-th app the spec that it should have.
func setSpec(object client.Object, network *api.MarketNetwork, i int, account api.MarketAccount) error {
	// The client decodes its answer into the object, which must share nothing with the market's.
	network = network.DeepCopy()
	wanted, peers := network.Spec.Apps[i], peersOf(network, network.Status.Apps[i])
	spec := api.MarketAppSpec{
		Account: account,
		Network: network.Status.Network, Comms: network.Spec.Comms, Endpoint: wanted.Endpoint, Trust: peers,
		Policy: wanted.Policy, PolicyArgs: wanted.PolicyArgs, Suspend: wanted.Suspend || network.Spec.Suspend, Stopped: wanted.Stopped,
	}
	switch object := object.(type) {
	case *api.MarketBidder:
		object.Spec = api.MarketBidderSpec{MarketAppSpec: spec, Sell: wanted.Sell}
		return override(network, wanted.Name, &object.Spec)
	case *api.MarketRequester:
		object.Spec = api.MarketRequesterSpec{MarketAppSpec: spec, BidderDIDs: slices.Clone(peers)}
		return override(network, wanted.Name, &object.Spec)
	case *api.Gateway:
		object.Spec = api.GatewaySpec{
			Profile: api.NetworkProfile, Suspend: spec.Suspend, Stopped: spec.Stopped, Network: spec.Network, Identity: &spec.Account, Comms: spec.Comms,
			Ingress: spec.Endpoint, Admission: admissionOf(network, wanted), BidderDIDs: peers, Options: wanted.Options, Quota: wanted.Quota,
		}
		return override(network, wanted.Name, &object.Spec)
	case *api.SshGateway:
		if !slices.ContainsFunc(network.Spec.Apps, func(app api.NetworkApp) bool { return app.Name == wanted.SSH.Gateway && app.Kind == api.KindGateway }) {
			return quota.Invalid(fmt.Errorf("ssh.gateway: the market has no Gateway %s", wanted.SSH.Gateway))
		}
		object.Spec = api.SSHGatewaySpec{
			Gateway: wanted.SSH.Gateway, Listen: cmp.Or(wanted.SSH.Listen, net.JoinHostPort(network.Spec.BindAddress, "2222")), Suspend: spec.Suspend, Stopped: spec.Stopped,
		}
		return override(network, wanted.Name, &object.Spec)
	}
	return nil
}

// override applies the market's patch for an app, unless that would change whose the app is or whether it runs.
func override[T any](network *api.MarketNetwork, app string, spec *T) error {
	var fields map[string]json.RawMessage
	_ = json.Unmarshal(network.Spec.Overrides[app].Raw, &fields) // Patch reports what is no object
	for _, fixed := range []string{"account", "gateway", "identity", "network", "profile", "stopped", "suspend"} {
		if _, set := fields[fixed]; set {
			return quota.Invalid(fmt.Errorf("overrides.%s: the market sets %s itself, so remove that", app, fixed))
		}
	}
	if err := quota.Patch(network.Spec.Overrides, app, spec); err != nil {
		return quota.Invalid(err)
	}
	return nil
}

// checkOverrides refuses a patch that would have no effect.
func checkOverrides(spec api.MarketNetworkSpec) error {
	for _, name := range slices.Sorted(maps.Keys(spec.Overrides)) {
		if !slices.Contains(localmarket.Services(), name) && !slices.ContainsFunc(spec.Apps, func(app api.NetworkApp) bool { return app.Name == name && !app.Remote }) {
			return fmt.Errorf("overrides: the market has no service or app %.64q on this machine", name)
		}
	}
	return nil
}
