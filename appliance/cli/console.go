package cli

import (
	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api/client"
)

func (a *app) consoleCommand() *cobra.Command {
	var local bool
	cmd := &cobra.Command{
		Use: "console", Short: "Print a link that signs one browser in to the operator's console", Args: takes(0, 0),
		RunE: a.withDaemon(func(cmd *cobra.Command, daemon *client.Client, _ []string) error {
			link, err := daemon.ConsoleLink(cmd.Context(), local)
			if err != nil {
				return err
			}
			cmd.PrintErrf("this link works once, until %s\n", moment(link.ExpiresAt))
			return say(cmd, "%s", link.URL)
		}),
	}
	cmd.Flags().BoolVar(&local, "local", false, "link to the control API's port, even if there is a gateway")
	return cmd
}
