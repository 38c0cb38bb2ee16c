package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/client-go/util/retry"
	objects "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
)

// onRemoteApp gives a command a body about the app that its argument names, in the market that --market names.
func (a *app) onRemoteApp(cmd *cobra.Command, run func(daemon *client.Client, network *api.MarketNetwork, name string) error) *cobra.Command {
	market := cmd.Flags().String("market", "local", "the private market's `name`")
	return a.withDaemon(cmd, func(daemon *client.Client, args []string) error {
		if api.CheckName(*market) != nil || api.CheckName(args[0]) != nil {
			return errors.New("the names of a market and its apps have lowercase letters, digits and dashes")
		}
		network := new(api.MarketNetwork)
		if err := daemon.Get(cmd.Context(), objects.ObjectKey{Namespace: api.OperatorNamespace, Name: *market}, network); apierrors.IsNotFound(err) {
			return fmt.Errorf("there is no market %s: start it with `berth market up %[1]s --wait`", *market)
		} else if err != nil {
			return err
		}
		return run(daemon, network, args[0])
	})
}

// editNetwork changes a market's spec, and waits until done is content with a status that is about the change.
func editNetwork(cmd *cobra.Command, daemon *client.Client, network *api.MarketNetwork, edit func(*api.MarketNetworkSpec) error, done func(api.MarketNetworkStatus) (bool, error)) error {
	err := retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		now := new(api.MarketNetwork)
		if err := daemon.Get(cmd.Context(), objects.ObjectKeyFromObject(network), now); err != nil {
			return err
		}
		if err := edit(&now.Spec); err != nil {
			return err
		}
		return daemon.Update(cmd.Context(), now)
	})
	if err != nil {
		return err
	}
	return followNetwork(cmd, daemon, &waitFlags{timeout: duration(5 * time.Minute)}, network, func(now *api.MarketNetwork) (bool, error) {
		if now == nil || now.DeletionTimestamp != nil {
			return false, fmt.Errorf("market %s was removed", network.Name)
		}
		return done(now.Status)
	})
}

func (a *app) marketInvite() *cobra.Command {
	cmd := command("invite APP", "Let another machine join a private market, and print its invitation, which holds a password")
	var in api.NetworkIngress
	cmd.Flags().StringVar(&in.Address, "address", "", "open the market at this IPv4 `address` of this machine, as on a LAN")
	cmd.Flags().StringVar(&in.URL, "url", "", "open the market below this `origin`, such as https://market.example.org")
	requester := cmd.Flags().Bool("requester", false, "invite a machine that rents VMs, and not one that sells them")
	file := cmd.Flags().String("file", "", "write the invitation to this `path`, which only you can read, and not to standard output")
	return a.onRemoteApp(cmd, func(daemon *client.Client, network *api.MarketNetwork, name string) error {
		wanted := api.NetworkApp{Name: name, Kind: api.KindBidder, Remote: true}
		if *requester {
			wanted.Kind = api.KindRequester
		}
		err := editNetwork(cmd, daemon, network, func(spec *api.MarketNetworkSpec) error { return addRemoteApp(spec, wanted, in) }, func(status api.MarketNetworkStatus) (bool, error) {
			reachable := meta.IsStatusConditionTrue(status.Conditions, api.ConditionServicesReady)
			if !reachable && status.Phase == api.NetworkFailed {
				return false, fmt.Errorf("market %s is Failed: %s", network.Name, printable(status.Message))
			}
			return reachable && slices.ContainsFunc(status.Apps, func(app api.NetworkAppStatus) bool { return app.Name == name && app.Remote && app.DID != "" }), nil
		})
		if err != nil {
			return err
		}
		invitation, err := daemon.Invite(cmd.Context(), network, name)
		if err != nil {
			return err
		}
		text, _ := json.MarshalIndent(invitation, "", "  ") // nothing in it can fail
		if text = append(text, '\n'); *file == "" {
			_, err = cmd.OutOrStdout().Write(text)
		} else {
			err = writePrivate(*file, text)
		}
		if err != nil {
			return fmt.Errorf("write the invitation: %w", err)
		}
		cmd.PrintErrf("%s is invited as %s: on its machine, give the invitation to `berth market join`\n", name, invitation.DID)
		return nil
	})
}

// addRemoteApp lists an app unless it is listed, and sets those parts of the ingress that were given.
func addRemoteApp(spec *api.MarketNetworkSpec, wanted api.NetworkApp, in api.NetworkIngress) error {
	if in.Address != "" {
		spec.Ingress.Address = in.Address
	}
	if in.URL != "" {
		spec.Ingress.URL = strings.ToLower(in.URL)
	}
	switch i := slices.IndexFunc(spec.Apps, func(app api.NetworkApp) bool { return app.Name == wanted.Name }); {
	case spec.Ingress == api.NetworkIngress{}:
		return errors.New("no other machine can reach the market yet: add --address with this machine's address on their network, or --url with a public name")
	case spec.Suspend:
		return errors.New("the market is suspended: resume it with `berth market up`")
	case i < 0:
		spec.Apps = append(spec.Apps, wanted)
	case !spec.Apps[i].Remote:
		return fmt.Errorf("%s is an app on this machine: choose another name", wanted.Name)
	case spec.Apps[i].Kind != wanted.Kind:
		return fmt.Errorf("%s was invited as a %s: choose another name, or first run `berth market remove %[1]s`", wanted.Name, spec.Apps[i].Kind)
	}
	return nil
}

func (a *app) marketRemove() *cobra.Command {
	cmd := command("remove APP", "Shut an invited machine out of a private market")
	yes := (*consent)(cmd.Flags().BoolP("yes", "y", false, "cut off its VMs without asking"))
	return a.onRemoteApp(cmd, func(daemon *client.Client, network *api.MarketNetwork, name string) error {
		isIt := func(app api.NetworkAppStatus) bool { return app.Name == name && app.Remote }
		i := slices.IndexFunc(network.Status.Apps, isIt)
		if i < 0 {
			return fmt.Errorf("market %s has invited no app %s", network.Name, name)
		}
		if err := askAboutVMs(cmd, daemon, yes, network.Status.Apps[i].DID); err != nil {
			return err
		}
		err := editNetwork(cmd, daemon, network, func(spec *api.MarketNetworkSpec) error {
			spec.Apps = slices.DeleteFunc(spec.Apps, func(app api.NetworkApp) bool { return app.Name == name && app.Remote })
			return nil
		}, func(status api.MarketNetworkStatus) (bool, error) {
			return !slices.ContainsFunc(status.Apps, isIt), nil
		})
		if err != nil {
			return err
		}
		return say(cmd, "%s is removed from market %s", name, network.Name)
	})
}

// askAboutVMs asks if this machine has rented VMs from an account, or has sold it some.
func askAboutVMs(cmd *cobra.Command, daemon *client.Client, yes *consent, did string) error {
	var contracts api.ComputeContractList
	var bidders api.MarketBidderList
	if err := errors.Join(daemon.List(cmd.Context(), &contracts), daemon.List(cmd.Context(), &bidders)); err != nil {
		return fmt.Errorf("look for its VMs: %w", err)
	}
	var names []string
	for _, c := range contracts.Items {
		if did != "" && c.Status.Contract.Winner == did && !c.Status.Phase.Finished() {
			names = append(names, c.Name)
		}
	}
	for _, b := range bidders.Items {
		for _, guest := range b.Status.Guests {
			if guest.Requester == did {
				names = append(names, guest.Role)
			}
		}
	}
	if len(names) == 0 {
		return nil
	}
	return yes.confirm(cmd, "these VMs could no longer be released, and would run until their contracts expire: "+strings.Join(names, ", "))
}
