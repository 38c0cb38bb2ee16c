package quota

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/berth/berth/appliance/api"
)

type invalidError struct{ error }

// Invalid marks an error as one that only a change of the gateway's spec can fix.
func Invalid(err error) error { return invalidError{err} }

// IsInvalid reports whether Invalid has marked an error.
func IsInvalid(err error) bool { return errors.As(err, new(invalidError)) }

// CheckGateway returns why a gateway's spec cannot work, whatever else exists.
func CheckGateway(g *api.Gateway) error {
	_, errOptions := ParseOptions(g.Spec.Options)
	_, errProvider := ParseProvider(g.Spec.ClusterProvider)
	return cmp.Or(checkProfile(g), checkAdmission(g.Spec), errOptions, errProvider, checkOverrides(g),
		Override(g, Requester, new(api.MarketRequesterSpec)), Override(g, AccountRequesters, new(api.MarketRequesterSpec)), Override(g, Clusters, new(api.ClusterSpec)))
}

func checkProfile(g *api.Gateway) error {
	spec := g.Spec
	switch {
	case spec.Profile == api.ProfileRequester:
		return checkReference(g)
	case spec.Profile != api.ProfileProd && spec.Profile != api.NetworkProfile:
		return fmt.Errorf("there is no profile %q: use prod, market-network or requester", spec.Profile)
	case spec.RequesterRef != nil:
		return fmt.Errorf("requesterRef is set under the profile %s: remove it, or use the profile requester", spec.Profile)
	case spec.Profile == api.NetworkProfile && (spec.Identity == nil || spec.Network.IngressHost == ""):
		return errors.New("the profile market-network needs a local market's network and an identity there: list the gateway among a MarketNetwork's apps")
	case spec.Identity == nil && spec.Admission.Operator == "":
		return errors.New("the gateway has no operator: give admission.operator, or an identity")
	case spec.Identity != nil && spec.Identity.PasswordRef == "":
		return errors.New("identity needs a passwordRef")
	case spec.Ingress.Dispatcher:
		return errors.New("ingress.dispatcher would let the dispatcher read kubeconfigs: use ingress.sharedPort, which a dispatcher carries unopened")
	case spec.Ingress == api.MarketEndpoint{} && spec.Profile == api.ProfileProd:
		return errors.New("tenants need an address: give ingress.url or ingress.sharedPort")
	}
	return nil
}

func checkReference(g *api.Gateway) error {
	switch ref := g.Spec.RequesterRef; {
	case ref == nil:
		return errors.New("the profile requester needs a requesterRef")
	case ref.Name == "":
		return errors.New("requesterRef has no name: give that of a MarketRequester")
	case ref.Kind != "" && ref.Kind != string(api.KindRequester):
		return fmt.Errorf("requesterRef names the kind %.64q: only a MarketRequester can rent", ref.Kind)
	case ref.Namespace != "" && ref.Namespace != g.Namespace:
		return fmt.Errorf("requesterRef points outside the namespace %s: make the gateway beside its requester", g.Namespace)
	case g.Spec.Identity != nil || g.Spec.Ingress != api.MarketEndpoint{} || g.Spec.Admission.Operator != "":
		return errors.New("the profile requester takes its identity from the requester and serves only this machine: remove identity, ingress and admission")
	}
	return nil
}

func checkAdmission(spec api.GatewaySpec) error {
	if !slices.Contains([]string{"", "tangled-vouch", "only-me", "mutuals", "open"}, spec.Admission.Policy) {
		return fmt.Errorf("admission.policy is %q: choose tangled-vouch, only-me, mutuals or open", spec.Admission.Policy)
	}
	dids := slices.Concat(spec.Admission.Accounts, spec.BidderDIDs)
	if spec.Admission.Operator != "" {
		dids = append(dids, spec.Admission.Operator)
	}
	for _, did := range dids {
		if err := api.CheckDID(did); err != nil {
			return err
		}
	}
	return nil
}
