package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
)

// orphansOf lists the orphans that --owner selects.
func (c *clusters) orphansOf(ctx context.Context, daemon *client.Client) (api.OrphanList, error) {
	all, err := daemon.Orphans(ctx)
	all.Items = slices.DeleteFunc(all.Items, func(o api.Orphan) bool { return c.owner != "" && o.Owner != c.owner })
	return all, err
}

// findOrphan takes an instance id, or a name that only one orphan has.
func (c *clusters) findOrphan(ctx context.Context, daemon *client.Client, word string) (api.Orphan, error) {
	all, err := c.orphansOf(ctx, daemon)
	word = strings.ToLower(word)
	// An id comes first, since a tenant may give their cluster any name.
	if at := slices.IndexFunc(all.Items, func(o api.Orphan) bool { return o.Instance == word }); at >= 0 {
		return all.Items[at], nil
	}
	switch named := slices.DeleteFunc(all.Items, func(o api.Orphan) bool { return o.Name != word || o.Owner != c.owner }); {
	case err != nil:
	case len(named) == 1:
		return named[0], nil
	case len(named) == 0:
		err = fmt.Errorf("no orphan of this owner is called %.64q: `berth cluster orphans` lists them, and an instance id needs no --owner", word)
	default:
		err = fmt.Errorf("%d orphans are called %s: give the instance id that `berth cluster orphans` shows", len(named), word)
	}
	return api.Orphan{}, err
}

func (c *clusters) orphans() *cobra.Command {
	cmd := command("orphans", "List the clusters whose objects were lost and whose data is still kept")
	output := addOutput(cmd)
	return c.withDaemon(cmd, func(daemon *client.Client, _ []string) error {
		all, err := c.orphansOf(cmd.Context(), daemon)
		if err != nil {
			return err
		}
		t := table{{"NAME", "INSTANCE", "VERSION", "OWNER", "KEPT UNTIL"}}
		for _, o := range all.Items {
			t.add(o.Name, o.Instance, o.Version, cmp.Or(o.Owner, "-"), moment(o.KeptUntil))
		}
		return output.print(cmd, all, t)
	})
}

func (c *clusters) recoverOrphan() *cobra.Command {
	cmd := command("recover NAME|INSTANCE", "Bring an orphan back, with its data, address, kubeconfigs and revocations")
	flags := addWait(cmd, "it is Ready")
	name := cmd.Flags().String("as", "", "its new `name`, if not the one that it had")
	return c.withDaemon(cmd, func(daemon *client.Client, args []string) error {
		orphan, err := c.findOrphan(cmd.Context(), daemon, args[0])
		if err != nil {
			return err
		}
		cluster, err := daemon.RecoverOrphan(cmd.Context(), orphan.Instance, *name)
		if apierrors.IsAlreadyExists(err) {
			return fmt.Errorf("another cluster is called %s now: give this one a new name with --as", cmp.Or(*name, orphan.Name))
		} else if err != nil {
			return err
		}
		return target{Cluster: cluster, cmd: cmd, daemon: daemon}.finish(flags, "recovered", api.ReasonServing)
	})
}

func (c *clusters) purgeOrphan() *cobra.Command {
	cmd := command("purge NAME|INSTANCE", "Remove an orphan's data and volumes now")
	return c.withDaemon(cmd, func(daemon *client.Client, args []string) error {
		orphan, err := c.findOrphan(cmd.Context(), daemon, args[0])
		if err == nil {
			err = daemon.PurgeOrphan(cmd.Context(), orphan.Instance)
		}
		if err != nil {
			return err
		}
		return say(cmd, "the data of %s (instance %s) is removed", orphan.Name, orphan.Instance)
	})
}
