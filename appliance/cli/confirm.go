package cli

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
)

// consent is the flag --yes of a command that can destroy volumes.
type consent bool

func addConsent(cmd *cobra.Command) *consent {
	return (*consent)(cmd.Flags().BoolP("yes", "y", false, "destroy the volumes on rented nodes without asking"))
}

// get returns nil if no volume is at stake, or if the user agrees to lose them.
func (c consent) get(cmd *cobra.Command, volumes api.RentedVolumes) error {
	if volumes.Count == 0 {
		return nil
	}
	return c.ask(cmd, volumes.String())
}

func (c consent) ask(cmd *cobra.Command, volumes string) error {
	return c.confirm(cmd, "this destroys the only copy of these volumes: "+printable(volumes))
}

func (c consent) confirm(cmd *cobra.Command, loss string) error {
	if c {
		cmd.PrintErrln(loss)
		return nil
	}
	if input, ok := cmd.InOrStdin().(*os.File); !ok || !term.IsTerminal(int(input.Fd())) {
		return fmt.Errorf("%s; nothing was changed: copy their data off first, or pass --yes", loss)
	}
	cmd.PrintErrf("%s\ngo on? [y/N] ", loss)
	answer, err := interruptible(cmd.Context(), func() (string, error) {
		line, _ := bufio.NewReader(cmd.InOrStdin()).ReadString('\n') // the end of the input is no yes
		return strings.ToLower(strings.TrimSpace(line)), nil
	})
	if err == nil && answer != "y" && answer != "yes" {
		return errors.New("nothing was changed")
	}
	return err
}

// toRelease asks about the volumes on the nodes that a command is about to release, and returns the claims that hold any.
func (c consent) toRelease(cmd *cobra.Command, daemon *client.Client, affected func(*api.NodeClaim) bool) ([]*api.NodeClaim, error) {
	var list api.NodeClaimList
	if err := daemon.List(cmd.Context(), &list); err != nil {
		return nil, fmt.Errorf("look for volumes on rented nodes: %w", err)
	}
	var holders []*api.NodeClaim
	var volumes api.RentedVolumes
	for i := range list.Items {
		if claim := &list.Items[i]; claim.HoldsVolumes() && affected(claim) {
			holders = append(holders, claim)
			volumes.Add(claim)
		}
	}
	return holders, c.get(cmd, volumes)
}

// askAboutMarket asks about the volumes on the nodes that a local market's apps have rented or sold.
func askAboutMarket(cmd *cobra.Command, daemon *client.Client, yes *consent, network *api.MarketNetwork) error {
	_, err := yes.toRelease(cmd, daemon, func(claim *api.NodeClaim) bool {
		return slices.ContainsFunc(network.Status.Apps, func(app api.NetworkAppStatus) bool {
			return app.Namespace == claim.Status.Infra.Requester.Namespace || app.DID != "" && app.DID == claim.Status.Contract.Winner
		})
	})
	return err
}

func (t target) owns(claim *api.NodeClaim) bool {
	return claim.Namespace == t.Namespace && claim.Spec.ClusterRef.Name == t.Name && claim.Status.Instance == t.Status.Instance
}
