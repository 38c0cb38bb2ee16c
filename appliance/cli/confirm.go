package cli

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	objects "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
)

const maxVolumesNamed = 16

// consent is the flag --yes of a command that can destroy volumes.
type consent bool

func addConsent(cmd *cobra.Command) *consent {
	return (*consent)(cmd.Flags().BoolP("yes", "y", false, "destroy volumes without asking"))
}

// get returns nil if no local volume is at stake, or if the user agrees to lose them.
func (c consent) get(cmd *cobra.Command, volumes api.RentedVolumes) error {
	if volumes.Count == 0 {
		return nil
	}
	return c.ask(cmd, volumes.String())
}

func (c consent) ask(cmd *cobra.Command, volumes string) error {
	return c.confirm(cmd, "this destroys the only copy of these local volumes: "+volumes)
}

// toDelete is get for a command that deletes clusters, which also destroys their volumes on the appliance.
func (c consent) toDelete(cmd *cobra.Command, stored []listedVolume, local api.RentedVolumes) error {
	if len(stored) == 0 {
		return c.get(cmd, local)
	}
	all := api.RentedVolumes{Count: int32(len(stored)) + local.Count}
	for _, v := range stored[:min(len(stored), maxVolumesNamed)] {
		all.Names = append(all.Names, cmp.Or(v.Claim, v.Name)+" of cluster "+v.Cluster)
	}
	all.Names = append(all.Names, local.Names...)
	return c.confirm(cmd, "this destroys all of these volumes, even if their reclaim policy is Retain: "+all.String())
}

// confirm returns nil if the user agrees to a loss.
func (c consent) confirm(cmd *cobra.Command, loss string) error {
	loss = printable(loss)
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

// localVolumes finds the local volumes on some rented nodes, and the claims of those nodes that hold any.
func localVolumes(cmd *cobra.Command, daemon *client.Client, affected func(*api.NodeClaim) bool, among ...objects.ListOption) (holders []*api.NodeClaim, volumes api.RentedVolumes, err error) {
	var list api.NodeClaimList
	if err := daemon.List(cmd.Context(), &list, among...); err != nil {
		return nil, volumes, fmt.Errorf("look for volumes on rented nodes: %w", err)
	}
	for i := range list.Items {
		if claim := &list.Items[i]; claim.HoldsVolumes() && affected(claim) {
			holders = append(holders, claim)
			volumes.Add(claim)
		}
	}
	return holders, volumes, nil
}

// toRelease asks about the local volumes on the nodes that a command is about to release, and returns the claims that hold any.
func (c consent) toRelease(cmd *cobra.Command, daemon *client.Client, affected func(*api.NodeClaim) bool, among ...objects.ListOption) ([]*api.NodeClaim, error) {
	holders, volumes, err := localVolumes(cmd, daemon, affected, among...)
	if err != nil {
		return nil, err
	}
	return holders, c.get(cmd, volumes)
}

// askAboutMarket asks about the volumes of a local market's gateways' clusters, and about those on the nodes that its apps have rented or sold.
func askAboutMarket(cmd *cobra.Command, daemon *client.Client, yes *consent, network *api.MarketNetwork) error {
	var clusters api.ClusterList
	if err := daemon.List(cmd.Context(), &clusters); err != nil {
		return fmt.Errorf("look for the market's clusters: %w", err)
	}
	doomed := slices.DeleteFunc(clusters.Items, func(c api.Cluster) bool {
		return !slices.ContainsFunc(network.Status.Apps, func(app api.NetworkAppStatus) bool {
			return app.Kind == api.KindGateway && c.Spec.Gateway == api.GatewayRef{Namespace: app.Namespace, Name: app.Name}
		})
	})
	_, local, err := localVolumes(cmd, daemon, func(claim *api.NodeClaim) bool {
		return slices.ContainsFunc(network.Status.Apps, func(app api.NetworkAppStatus) bool {
			return app.Namespace == claim.Status.Infra.Requester.Namespace || app.DID != "" && app.DID == claim.Status.Contract.Winner
		})
	})
	if err != nil {
		return err
	}
	return yes.toDelete(cmd, volumesOf(doomed...), local)
}

func (t target) owns(claim *api.NodeClaim) bool {
	return claim.Namespace == t.Namespace && claim.Spec.ClusterRef.Name == t.Name && claim.Status.Instance == t.Status.Instance
}
