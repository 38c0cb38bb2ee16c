package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	objects "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
)

// onNetwork returns a command about the local market that its argument names.
func (a *app) onNetwork(use, short string, run func(*cobra.Command, *client.Client, *api.MarketNetwork) error) *cobra.Command {
	return &cobra.Command{
		Use: use + " [NAME]", Short: short, Args: takes(0, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			name := append(args, "local")[0]
			if api.CheckName(name) != nil {
				return fmt.Errorf("%.80q is not a market's name: use lowercase letters, digits and dashes", name)
			}
			daemon, err := a.connect(cmd)
			if err != nil {
				return err
			}
			return run(cmd, daemon, &api.MarketNetwork{ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: name}})
		},
	}
}

func (a *app) marketUp() *cobra.Command {
	var flags waitFlags
	cmd := a.onNetwork("up", "Start a private market on this machine, with a bidder, a requester and a gateway", func(cmd *cobra.Command, daemon *client.Client, network *api.MarketNetwork) error {
		_, err := controllerutil.CreateOrPatch(cmd.Context(), daemon, network, func() error {
			if network.DeletionTimestamp != nil {
				return fmt.Errorf("market %s is being removed: wait for that with `berth market down %[1]s --wait`", network.Name)
			}
			if network.Spec.Suspend = false; network.UID == "" {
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
	flags.add(cmd, "it is Ready")
	return cmd
}

func (a *app) marketDown() *cobra.Command {
	var yes consent
	var flags waitFlags
	cmd := a.onNetwork("down", "Remove a private market, with its guests and accounts", func(cmd *cobra.Command, daemon *client.Client, network *api.MarketNetwork) error {
		err := daemon.Get(cmd.Context(), objects.ObjectKeyFromObject(network), network)
		if apierrors.IsNotFound(err) {
			return say(cmd, "there is no market %s", network.Name)
		} else if err != nil {
			return err
		}
		if err := askAboutMarket(cmd, daemon, yes, network); err != nil {
			return err
		}
		if err := daemon.Delete(cmd.Context(), network, objects.Preconditions{UID: &network.UID}); objects.IgnoreNotFound(err) != nil {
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
	flags.add(cmd, "it is gone")
	yes.add(cmd)
	return cmd
}

// followNetwork shows a market's steps until done says so. done sees only a status that is about the newest spec,
// and nil once the market is gone.
func followNetwork(cmd *cobra.Command, daemon *client.Client, flags waitFlags, network *api.MarketNetwork, done func(*api.MarketNetwork) (bool, error)) error {
	return flags.poll(cmd, func(ctx context.Context) (step string, over bool, err error) {
		now := new(api.MarketNetwork)
		switch gone, trouble := lookAgain(ctx, daemon, network, now); {
		case gone:
			now = nil
		case trouble != "":
			return trouble, false, nil
		case now.Status.ObservedGeneration < now.Generation:
			return "waiting for the daemon to act", false, nil
		default:
			step = fmt.Sprintf("%s: %s", now.Status.Phase, now.Status.Message)
		}
		over, err = done(now)
		return step, over, err
	})
}
