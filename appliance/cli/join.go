package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	objects "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/appliance/config"
)

const maxInvitation = 128 << 10

// A marketApp is a bidder or a requester. spec and status point into its object.
type marketApp struct {
	object objects.Object
	spec   *api.MarketAppSpec
	status *api.MarketAppStatus
}

func bidderApp(b *api.MarketBidder) marketApp {
	return marketApp{b, &b.Spec.MarketAppSpec, &b.Status.MarketAppStatus}
}

func requesterApp(r *api.MarketRequester) marketApp {
	return marketApp{r, &r.Spec.MarketAppSpec, &r.Status}
}

func listMarketApps(cmd *cobra.Command, daemon *client.Client) (apps []marketApp, err error) {
	var bidders api.MarketBidderList
	var requesters api.MarketRequesterList
	err = errors.Join(daemon.List(cmd.Context(), &bidders), daemon.List(cmd.Context(), &requesters))
	for i := range bidders.Items {
		apps = append(apps, bidderApp(&bidders.Items[i]))
	}
	for i := range requesters.Items {
		apps = append(apps, requesterApp(&requesters.Items[i]))
	}
	return apps, err
}

func readInvitation(cmd *cobra.Command, path string) (invitation api.Invitation, err error) {
	text, err := interruptible(cmd.Context(), func() ([]byte, error) { return readText(cmd, path, maxInvitation) })
	if err != nil {
		return invitation, err
	}
	// The decoder's error could quote the password, and Check says what to do.
	if json.Unmarshal(text, &invitation) != nil {
		invitation = api.Invitation{Format: invitation.Format}
	}
	return invitation, invitation.Check()
}

func (a *app) marketJoin() *cobra.Command {
	cmd := command("join FILE", "Join another machine's private market with an invitation; - reads standard input")
	flags := addWait(cmd, "its app is Ready")
	cpus := cmd.Flags().Int64("cpus", 0, "how many of this machine's CPUs a bidder sells")
	memory := cmd.Flags().String("memory", "", "how much of its memory, a `size` such as 8Gi")
	emulation := cmd.Flags().Bool("allow-emulation", false, "sell slow, emulated guests if KVM does not work")
	return withBody(cmd, func(args []string) error {
		var size config.Bytes
		if *memory != "" {
			if err := size.UnmarshalText([]byte(*memory)); err != nil || size < 256<<20 {
				return errors.New("--memory is a size of at least 256Mi: write it with its unit, like 8Gi")
			}
		}
		invitation, err := readInvitation(cmd, args[0])
		if err != nil {
			return err
		}
		name := metav1.ObjectMeta{Namespace: api.AppNamespace(invitation.Market, invitation.App), Name: invitation.App}
		bidder := &api.MarketBidder{ObjectMeta: name}
		joined := bidderApp(bidder)
		if invitation.Kind == api.KindRequester {
			if joined = requesterApp(&api.MarketRequester{ObjectMeta: name}); *cpus != 0 || size != 0 || *emulation {
				return errors.New("the invitation is for a requester, which sells nothing: remove --cpus, --memory and --allow-emulation")
			}
		}
		daemon, err := a.connect(cmd)
		if err != nil {
			return err
		}
		err = join(cmd, daemon, invitation, joined, func() {
			sell := &bidder.Spec.Sell
			if sell.CPUs, sell.MemoryMiB = cmp.Or(*cpus, sell.CPUs), cmp.Or(int64(size>>20), sell.MemoryMiB); cmd.Flags().Changed("allow-emulation") {
				sell.AllowEmulation = *emulation
			}
		})
		if err != nil {
			return err
		} else if !flags.wait {
			return say(cmd, "%s is joining market %s: `berth market status` shows how far it is", invitation.App, invitation.Market)
		}
		if err := awaitJoined(cmd, daemon, flags, joined); err != nil {
			return err
		}
		return say(cmd, "%s has joined market %s as %s", invitation.App, invitation.Market, invitation.DID)
	})
}

// join stores the password, and makes or updates the app's object. It keeps the settings that the invitation does not have.
func join(cmd *cobra.Command, daemon *client.Client, invitation api.Invitation, joined marketApp, setSale func()) error {
	others, err := listMarketApps(cmd, daemon)
	if err != nil {
		return err
	}
	key := objects.ObjectKeyFromObject(joined.object)
	for _, other := range others {
		if err := checkBeside(invitation, key, other); err != nil {
			return err
		}
	}
	if err := daemon.SetJoinedPassword(cmd.Context(), key.Namespace, key.Name, invitation.Password); err != nil {
		return err
	}
	_, err = controllerutil.CreateOrPatch(cmd.Context(), daemon, joined.object, func() error {
		if joined.object.GetUID() == "" {
			joined.object.SetLabels(map[string]string{api.JoinedLabel: invitation.Market})
		}
		annotations := map[string]string{}
		maps.Copy(annotations, joined.object.GetAnnotations())
		annotations[api.InvitedAnnotation] = invitation.IssuedAt.Format(time.RFC3339Nano)
		joined.object.SetAnnotations(annotations)
		joined.spec.Account = api.MarketAccount{Handle: invitation.Handle, PDS: invitation.PDS, PasswordRef: api.JoinedPasswordRef(key.Namespace, key.Name)}
		joined.spec.Network = invitation.Network
		setSale()
		return nil
	})
	return err
}

// checkBeside returns an error if an invitation's app cannot be on the same machine as another.
func checkBeside(invitation api.Invitation, key objects.ObjectKey, other marketApp) error {
	theirs, network := other.spec.Network, invitation.Network
	invitedAt, _ := time.Parse(time.RFC3339Nano, other.object.GetAnnotations()[api.InvitedAnnotation]) // the zero time is before all
	sameMarket := theirs.Dispatcher != "" && (theirs.PLCURL == network.PLCURL || theirs.CABundle == network.CABundle)
	switch same := objects.ObjectKeyFromObject(other.object) == key; {
	case same && other.object.GetLabels()[api.JoinedLabel] == "":
		return fmt.Errorf("this machine has an app %s of its own: ask for an invitation under another name", key)
	case same && other.object.GetDeletionTimestamp() != nil:
		return fmt.Errorf("%s is leaving: wait for that with `berth market leave %[1]s`", key.Name)
	case same && (other.spec.Account.Handle != invitation.Handle || other.status.DID != "" && other.status.DID != invitation.DID):
		return fmt.Errorf("%s has joined with another account: first run `berth market leave %[1]s`", key.Name)
	case same && invitation.IssuedAt.Before(invitedAt):
		return fmt.Errorf("%s has joined with a later invitation, which has replaced this one: use that, or ask for a new one", key.Name)
	// All guests of a machine share one table of hosts.
	case !same && theirs.IngressHost == network.IngressHost && !sameMarket:
		return fmt.Errorf("%s/%s is in another market with the names of %s: remove one of the two, or ask for a market with another name",
			other.object.GetNamespace(), other.object.GetName(), network.IngressHost)
	}
	return nil
}

// checkNotJoined returns an error if a new local market would have the names of one that this machine has joined.
func checkNotJoined(cmd *cobra.Command, daemon *client.Client, market string) error {
	apps, err := listMarketApps(cmd, daemon)
	if slices.ContainsFunc(apps, func(app marketApp) bool { return app.object.GetLabels()[api.JoinedLabel] == market }) {
		return errors.New("this machine has joined a market of that name: give its own another, as in `berth market up mine`")
	}
	return err
}

func awaitJoined(cmd *cobra.Command, daemon *client.Client, flags *waitFlags, joined marketApp) error {
	refused := func(app marketApp) bool {
		ready := meta.FindStatusCondition(app.status.Conditions, api.ConditionReady)
		return ready != nil && ready.Reason == string(api.AppFailed)
	}
	return followApp(cmd, daemon, flags, joined, func(now *marketApp) (bool, error) {
		switch {
		case now == nil:
			return false, fmt.Errorf("%s was deleted", joined.object.GetName())
		case now.status.ObservedGeneration < now.object.GetGeneration():
			return false, nil
		// A refusal from before is about the last password.
		case refused(*now) && !refused(joined):
			return false, fmt.Errorf("%s cannot join: %s", now.object.GetName(), printable(now.status.Message))
		case now.status.Phase == api.AppSuspended:
			return false, fmt.Errorf("%s has joined, and is Suspended: %s", now.object.GetName(), printable(now.status.Message))
		}
		return now.status.Phase == api.AppReady, nil
	})
}

// followApp shows an app's steps until done says so. done gets nil once the app is gone.
func followApp(cmd *cobra.Command, daemon *client.Client, flags *waitFlags, was marketApp, done func(*marketApp) (bool, error)) error {
	look := func(now *marketApp) (step string, over bool, err error) {
		if now != nil {
			step = strings.TrimSuffix(fmt.Sprintf("%s: %s", cmp.Or(now.status.Phase, api.AppPending), now.status.Message), ": ")
		}
		over, err = done(now)
		return step, over, err
	}
	if bidder, ok := was.object.(*api.MarketBidder); ok {
		return follow(cmd, daemon, flags, bidder, func(now *api.MarketBidder) (string, bool, error) { return look(viewOf(now, bidderApp)) })
	}
	return follow(cmd, daemon, flags, was.object.(*api.MarketRequester), func(now *api.MarketRequester) (string, bool, error) { return look(viewOf(now, requesterApp)) })
}

func viewOf[T any](object *T, view func(*T) marketApp) *marketApp {
	if object == nil {
		return nil
	}
	return new(view(object))
}

func (a *app) marketLeave() *cobra.Command {
	cmd := command("leave [APP]", "Leave another machine's private market, which ends the VMs that were sold or rented there")
	yes := (*consent)(cmd.Flags().BoolP("yes", "y", false, "end the VMs without asking"))
	return a.withDaemon(cmd, func(daemon *client.Client, args []string) error {
		joined, err := findJoined(cmd, daemon, append(args, "")[0])
		if err != nil {
			return err
		}
		key := objects.ObjectKeyFromObject(joined.object)
		if err := askToLeave(cmd, daemon, yes, joined); err != nil {
			return err
		}
		if err := deleteObject(cmd.Context(), daemon, joined.object); err != nil {
			return err
		}
		if err := followApp(cmd, daemon, new(waitFlags), joined, func(now *marketApp) (bool, error) { return now == nil, nil }); err != nil {
			return err
		}
		if err := daemon.DeleteJoinedPassword(cmd.Context(), key.Namespace, key.Name); err != nil {
			return err
		}
		return say(cmd, "%s has left market %s", key.Name, joined.object.GetLabels()[api.JoinedLabel])
	})
}

// findJoined returns the joined app of a name or a namespace/name or, without one, the only one.
func findJoined(cmd *cobra.Command, daemon *client.Client, name string) (marketApp, error) {
	all, err := listMarketApps(cmd, daemon)
	var found []marketApp
	var names []string
	for _, one := range all {
		key := objects.ObjectKeyFromObject(one.object)
		if one.object.GetLabels()[api.JoinedLabel] != "" && (name == "" || name == key.Name || name == key.String()) {
			found, names = append(found, one), append(names, key.String())
		}
	}
	switch {
	case err != nil:
		return marketApp{}, err
	case len(found) == 0:
		return marketApp{}, errors.New("no such app has joined a market: `berth market status` lists the apps")
	case len(found) > 1:
		return marketApp{}, fmt.Errorf("several apps have joined: name one of %s", strings.Join(names, ", "))
	}
	return found[0], nil
}

func askToLeave(cmd *cobra.Command, daemon *client.Client, yes *consent, joined marketApp) error {
	var contracts api.ComputeContractList
	if err := daemon.List(cmd.Context(), &contracts, objects.InNamespace(joined.object.GetNamespace())); err != nil {
		return fmt.Errorf("look for its VMs: %w", err)
	}
	var names []string
	for _, c := range contracts.Items {
		if !c.Status.Phase.Finished() {
			names = append(names, c.Name)
		}
	}
	if bidder, ok := joined.object.(*api.MarketBidder); ok {
		for _, guest := range bidder.Status.Guests {
			names = append(names, guest.Role)
		}
	}
	if len(names) == 0 {
		return nil
	}
	return yes.confirm(cmd, "this destroys these VMs with their disks: "+strings.Join(names, ", "))
}
