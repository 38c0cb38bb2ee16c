package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/components/atproto"
)

const noMarket = "start a private market with `berth market up --wait`, or add an account under market: in the configuration"

func (a *app) marketStatus() *cobra.Command {
	cmd := command("status", "Show the bidders and requesters, what is sold and what was declined")
	output := addOutput(cmd)
	return a.withDaemon(cmd, func(daemon *client.Client, _ []string) error {
		var bidders api.MarketBidderList
		var requesters api.MarketRequesterList
		if err := errors.Join(daemon.List(cmd.Context(), &bidders), daemon.List(cmd.Context(), &requesters)); err != nil {
			return err
		}
		var t table
		for i := range bidders.Items {
			t.addBidder(&bidders.Items[i])
		}
		for _, r := range requesters.Items {
			t.add("requester", r.Namespace+"/"+r.Name+": "+strings.TrimSuffix(fmt.Sprintf("%s: %s", cmp.Or(r.Status.Phase, api.AppPending), r.Status.Message), ": "))
			t.add("  account", r.Spec.Account.Handle+" "+r.Status.DID)
		}
		if len(t) == 0 {
			cmd.PrintErrln("there is no bidder or requester:", noMarket)
		}
		return output.print(cmd, struct {
			Bidders    []api.MarketBidder    `json:"bidders"`
			Requesters []api.MarketRequester `json:"requesters"`
		}{bidders.Items, requesters.Items}, t)
	})
}

func (t *table) addBidder(b *api.MarketBidder) {
	t.add("bidder", b.Namespace+"/"+b.Name+": "+b.Summary())
	t.add("  account", b.Spec.Account.Handle+" "+b.Status.DID)
	t.add("  endpoint", cmp.Or(b.Status.Endpoint, "none yet"))
	for _, g := range b.Status.Guests {
		t.add("  guest", fmt.Sprintf("%.8s, %s of %s, %d CPUs, %d MiB, for %s, %s",
			g.ID, g.Role, g.Requester, g.CPUs, g.MemoryMiB, age(g.Since.Time), cmp.Or(g.State, "Starting")))
	}
	for _, d := range b.Status.Declines {
		t.add("  declined", fmt.Sprintf("%s, %s ago, %s: %s", d.Requester, age(d.At.Time), d.Kind, d.Reason))
	}
	for _, u := range b.Status.Usage {
		t.add("  usage", fmt.Sprintf("%s, %.2f VM-hours", u.Account, float64(u.VMSeconds)/3600))
	}
}

func (a *app) marketCheck() *cobra.Command {
	cmd := command("check", "Test each bidder and requester as its peers would; fail if a test does")
	output := addOutput(cmd)
	name := cmd.Flags().String("app", "", "the `name` of one bidder or requester; without it, all of them")
	return a.withDaemon(cmd, func(daemon *client.Client, _ []string) error {
		results, err := daemon.CheckMarket(cmd.Context(), *name)
		if err != nil {
			return err
		}
		var t table
		var checks []api.Check
		for _, result := range results.Items {
			t.add(strings.ToLower(strings.TrimPrefix(string(result.Kind), "Market")), result.App)
			first := len(t)
			t.addChecks(result.Checks)
			for _, note := range result.Notes {
				t.add("note", note)
			}
			for _, row := range t[first:] {
				row[0] = "  " + row[0]
			}
			checks = append(checks, result.Checks...)
		}
		return cmp.Or(output.print(cmd, results, t), failedChecks(checks))
	})
}

func (a *app) marketTrust() *cobra.Command {
	var name string
	set := func(use, short, done string, vouch bool) *cobra.Command {
		cmd := command(use+" DID|HANDLE", short)
		return a.withDaemon(cmd, func(daemon *client.Client, args []string) error {
			changed, err := daemon.SetVouch(cmd.Context(), name, args[0], vouch)
			for _, v := range changed.Items {
				account := v.Subject
				if v.Handle != "" {
					account = v.Handle + ", which is " + v.Subject
				}
				if err = errors.Join(err, say(cmd, "%s %s %s", v.App, done, account)); v.Listed && !vouch {
					cmd.PrintErrf("%s lists it under trust, and vouches for it again when it next starts\n", v.App)
				}
				if v.Former != "" {
					cmd.PrintErrf("that handle was %s before, whose vouch stays until `berth market trust remove %[1]s --app %s`\n", v.Former, v.App)
				}
			}
			return err
		})
	}
	list := command("list", "List the vouches")
	output := addOutput(list)
	a.withDaemon(list, func(daemon *client.Client, _ []string) error {
		vouches, err := daemon.Vouches(list.Context(), name)
		if err != nil {
			return err
		}
		t := table{{"APP", "ACCOUNT", "VOUCHES FOR", "HANDLE"}}
		for _, v := range vouches.Items {
			t.add(v.App, v.Account, v.Subject, v.Handle)
		}
		return output.print(list, vouches, t)
	})
	cmd := group("trust", "Choose whom this machine trades with", list,
		set("add", "Vouch for an account", "vouches for", true), set("remove", "Take a vouch back", "no longer vouches for", false))
	cmd.PersistentFlags().StringVar(&name, "app", "", "the `name` of one bidder or requester; without it, all of them")
	return cmd
}

func verifyRecord() *cobra.Command {
	cmd := command("verify-record FILE --repo DID", "Check a record's signatures offline, but not whose keys made them")
	repo := cmd.Flags().String("repo", "", "the `DID` of the account whose repo holds the record")
	return withBody(cmd, func(args []string) error {
		if err := api.CheckDID(*repo); err != nil {
			return fmt.Errorf("--repo names the account whose repo holds the record: %w", err)
		}
		text, err := readText(cmd, args[0], atproto.MaxBody)
		if err != nil {
			return err
		}
		// What getRecord answers has the record under "value".
		var fetched struct {
			Type  string `json:"$type"`
			Value json.RawMessage
		}
		if json.Unmarshal(text, &fetched) == nil && fetched.Type == "" && fetched.Value != nil {
			text = fetched.Value
		}
		var record atproto.Value
		var keys []string
		if err = json.Unmarshal(text, &record); err == nil {
			keys, err = atproto.Signers(record, *repo)
		}
		if err != nil {
			return fmt.Errorf("%s: %s", args[0], printable(err.Error()))
		}
		return say(cmd, "the attestation is valid for %s, signed by %s\nthe key binding was not checked: that the key is this account's takes the network to tell",
			*repo, strings.Join(keys, " and "))
	})
}
