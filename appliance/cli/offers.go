package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
)

func (a *app) marketOffers() *cobra.Command {
	v := &vms{app: a}
	cmd := command("offers", "List the bidders that the requester finds, and what a deal with each still needs")
	output := addOutput(cmd)
	cmd.Flags().StringVar(&v.requester, "requester", "", "the requester's `name` or namespace/name, if there are several")
	return a.withDaemon(cmd, func(daemon *client.Client, _ []string) error {
		owner, err := v.owner(cmd.Context(), daemon)
		if err != nil {
			return err
		}
		requester := owner.Namespace + "/" + owner.Name
		offers, err := daemon.Offers(cmd.Context(), requester)
		if err != nil {
			return err
		}
		if offers.Warning != "" {
			cmd.PrintErrln("warning:", printable(offers.Warning))
		} else if len(offers.Items) == 0 {
			cmd.PrintErrln("no bidder was found: vouch for one with `berth market trust add HANDLE`, or set market.network or market.relays")
		}
		t := table{{"BIDDER", "HANDLE", "CPUS", "MEMORY", "ENDPOINTS", "HEARTBEAT", "MISSING VOUCHES"}}
		var advice []string
		for _, offer := range offers.Items {
			t.addOffer(offer)
			advice = append(advice, adviceOn(offer, requester, offers.Account)...)
		}
		if err := output.print(cmd, offers, t); err != nil || *output != "" || len(advice) == 0 {
			return err
		}
		return say(cmd, "\n%s", strings.Join(advice, "\n"))
	})
}

func (t *table) addOffer(offer api.Offer) {
	stated := func(number int64, unit string) string {
		if number == 0 {
			return "-"
		}
		return fmt.Sprint(number, unit)
	}
	var kinds []string
	for _, endpoint := range offer.Endpoints {
		if !slices.Contains(kinds, endpoint.Kind) {
			kinds = append(kinds, endpoint.Kind)
		}
	}
	heartbeat := age(offer.HeartbeatAt) + " ago"
	if offer.HeartbeatAt.IsZero() {
		heartbeat = "none"
	} else if !offer.Fresh {
		heartbeat += ", stale"
	}
	t.add(offer.Bidder, cmp.Or(offer.Handle, "-"), stated(offer.MaxCPUs, ""), stated(offer.MaxMemoryMiB, "M"), cmp.Or(strings.Join(kinds, ","), "none"),
		heartbeat, missingVouches(offer))
}

func missingVouches(offer api.Offer) string {
	switch ours, theirs := offer.OurVouch == api.VouchMissing, offer.TheirVouch == api.VouchMissing; {
	case ours && theirs:
		return "yours, theirs"
	case ours:
		return "yours"
	case theirs:
		return "theirs"
	case offer.OurVouch == api.VouchUnknown || offer.TheirVouch == api.VouchUnknown:
		return "unknown"
	}
	return "none"
}

// adviceOn returns a line for each thing that a deal still needs. A stranger that has gone gets none.
func adviceOn(offer api.Offer, requester, account string) (lines []string) {
	add := func(format string, args ...any) {
		lines = append(lines, printable(cmp.Or(offer.Handle, offer.Bidder)+": "+fmt.Sprintf(format, args...)))
	}
	if offer.Problem != "" && (offer.Fresh || offer.OurVouch != api.VouchUnknown) {
		add("%s", offer.Problem)
	}
	if offer.OurVouch == api.VouchMissing {
		add("if you trust it, run `berth market trust add %s --app %s`", offer.Bidder, requester)
	}
	if offer.TheirVouch == api.VouchMissing {
		add("ask %s to vouch for %s", strings.TrimSuffix("its operator "+strings.Join(offer.Operators, " or "), " "), account)
	}
	return lines
}
