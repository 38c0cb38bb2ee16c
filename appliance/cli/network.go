package cli

import (
	"fmt"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	objects "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
)

// onNetwork gives a command a body about the local market that its argument names.
func (a *app) onNetwork(cmd *cobra.Command, run func(*client.Client, *api.MarketNetwork) error) *cobra.Command {
	return withBody(cmd, func(args []string) error {
		name := append(args, "local")[0]
		if api.CheckName(name) != nil {
			return fmt.Errorf("%.80q is not a market's name: use lowercase letters, digits and dashes", name)
		}
		daemon, err := a.connect(cmd)
		if err != nil {
			return err
		}
		return run(daemon, &api.MarketNetwork{ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: name}})
	})
}

func (a *app) marketUp() *cobra.Command {
	cmd := command("up [NAME]", "Start a private market on this machine, with a bidder, a requester and a gateway")
	flags := addWait(cmd, "it is Ready")
	return a.onNetwork(cmd, func(daemon *client.Client, network *api.MarketNetwork) error {
		_, err := controllerutil.CreateOrPatch(cmd.Context(), daemon, network, func() error {
			if network.DeletionTimestamp != nil {
				return fmt.Errorf("market %s is being removed: wait for that with `berth market down %[1]s --wait`", network.Name)
			}
			if network.Spec.Suspend = false; network.UID == "" {
				if err := checkNotJoined(cmd, daemon, network.Name); err != nil {
					return err
				}
				network.Spec.Apps = []api.NetworkApp{{Name: "bidder", Kind: api.KindBidder}, {Name: "requester", Kind: api.KindRequester}, {Name: "gateway", Kind: api.KindGateway}}
			}
			return nil
		})
		if err != nil {
			return err
		}
		if !flags.wait {
			return say(cmd, "market %s is starting", network.Name)
		}
		err = followNetwork(cmd, daemon, flags, network, func(now *api.MarketNetwork) (bool, error) {
			if now == nil || now.DeletionTimestamp != nil {
				return false, fmt.Errorf("market %s was removed", network.Name)
			}
			if now.Status.Phase == api.NetworkFailed || now.Status.Phase == api.NetworkSuspended {
				return false, fmt.Errorf("market %s is %s: %s", now.Name, now.Status.Phase, printable(now.Status.Message))
			}
			network.Status = now.Status
			return now.Status.Phase == api.NetworkReady, nil
		})
		if err != nil {
			return err
		}
		var t table
		for _, app := range network.Status.Apps {
			t.add(app.Name, string(app.Phase), app.DID)
		}
		if err := say(cmd, "market %s is Ready", network.Name); err != nil {
			return err
		}
		return t.print(cmd.OutOrStdout())
	})
}

func (a *app) marketDown() *cobra.Command {
	cmd := command("down [NAME]", "Remove a private market, with its guests, its accounts and its gateway's clusters")
	flags := addWait(cmd, "it is gone")
	yes := addConsent(cmd)
	return a.onNetwork(cmd, func(daemon *client.Client, network *api.MarketNetwork) error {
		err := daemon.Get(cmd.Context(), objects.ObjectKeyFromObject(network), network)
		if apierrors.IsNotFound(err) {
			return say(cmd, "there is no market %s", network.Name)
		} else if err != nil {
			return err
		}
		if err := askAboutMarket(cmd, daemon, yes, network); err != nil {
			return err
		}
		if err := deleteObject(cmd.Context(), daemon, network); err != nil {
			return err
		}
		if !flags.wait {
			return say(cmd, "market %s is being removed", network.Name)
		}
		if err := followNetwork(cmd, daemon, flags, network, func(now *api.MarketNetwork) (bool, error) { return now == nil, nil }); err != nil {
			return err
		}
		return say(cmd, "market %s is removed", network.Name)
	})
}

// followNetwork shows a market's steps until done says so. done sees only a status that is about the newest spec,
// and nil once the market is gone.
func followNetwork(cmd *cobra.Command, daemon *client.Client, flags *waitFlags, network *api.MarketNetwork, done func(*api.MarketNetwork) (bool, error)) error {
	return follow(cmd, daemon, flags, network, func(now *api.MarketNetwork) (step string, over bool, err error) {
		switch {
		case now == nil:
		case now.Status.ObservedGeneration < now.Generation:
			return "waiting for the daemon to act", false, nil
		default:
			step = fmt.Sprintf("%s: %s", now.Status.Phase, now.Status.Message)
		}
		over, err = done(now)
		return step, over, err
	})
}
