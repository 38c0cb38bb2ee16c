package cli

import (
	"fmt"
	"log/slog"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/bounded"
)

func (a *app) linkCommand() *cobra.Command {
	return group("link", "Reach machines and guests through NAT", a.linkShow(), linkGuest())
}

func (a *app) linkShow() *cobra.Command {
	cmd := command("show", "Print this machine's key and ticket, and open its link if need be")
	output := addOutput(cmd)
	return a.withDaemon(cmd, func(daemon *client.Client, _ []string) error {
		shown, err := daemon.Link(cmd.Context())
		if err != nil {
			return err
		}
		t := table{{"key", shown.Key}, {"ticket", shown.Ticket}, {"addresses", strings.Join(shown.Addresses, " ")}}
		if shown.Relay != nil {
			t.addChecks([]api.Check{*shown.Relay})
		}
		return output.print(cmd, shown, t)
	})
}

func linkGuest() *cobra.Command {
	cmd := command("guest", "In a rented guest, make its sshd reachable through a link")
	grantFile := cmd.Flags().String("grant", link.GrantFile, "the `file` that the bidder put in the guest")
	ticketFile := cmd.Flags().String("ticket", link.TicketFile, "the `file` to write the guest's ticket to")
	target := cmd.Flags().String("to", "127.0.0.1:22", "the `address` of sshd")
	return withBody(cmd, func([]string) error {
		grant, err := bounded.File(*grantFile)
		if err != nil {
			return fmt.Errorf("%w; this command is for a guest that a Berth bidder runs", err)
		}
		announce := func(ticket link.Ticket) error { return link.Announce(*ticketFile, ticket) }
		return link.ServeGuest(cmd.Context(), grant, *target, announce, slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil)))
	})
}
