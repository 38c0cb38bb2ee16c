package cli

import (
	"errors"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api"
)

func (c *clusters) kubeconfigCommand() *cobra.Command {
	ttl := duration(8 * time.Hour)
	cmd := c.named("kubeconfig NAME", "Print a new kubeconfig for a cluster")
	cmd.Flags().Var(&ttl, "ttl", "how long it is valid; 0 is until it is revoked")
	return c.onCluster(cmd, func(cluster backendCluster, _ []string) error {
		if ttl != 0 && time.Duration(ttl) < time.Minute {
			return errors.New("--ttl is too short: give at least 1m, or 0 for a kubeconfig that lasts until it is revoked")
		}
		issued, err := cluster.kubeconfig(time.Duration(ttl))
		if err != nil {
			return err
		}
		until := "it is revoked"
		if ttl != 0 {
			until = moment(time.Now().Add(time.Duration(ttl)))
		}
		cmd.PrintErrf("serial %s, valid until %s\n", issued.Serial, until)
		_, err = io.WriteString(cmd.OutOrStdout(), issued.Kubeconfig)
		return err
	})
}

// validity describes a kubeconfig. notAfter is nil for one that lasts until it is revoked.
func validity(notAfter *time.Time, revoked bool) (expires, state string) {
	expires, state = "never", "valid"
	if notAfter != nil {
		if expires = moment(*notAfter); time.Now().After(*notAfter) {
			state = "expired"
		}
	}
	if revoked {
		state = "revoked"
	}
	return expires, state
}

func (c *clusters) credentials() *cobra.Command {
	cmd := c.named("credentials NAME", "List the kubeconfigs that were issued for a cluster")
	output := addOutput(cmd)
	return c.onCluster(cmd, func(cluster backendCluster, _ []string) error {
		object, rows, err := cluster.credentials()
		if err != nil {
			return err
		}
		return output.print(cmd, object, rows)
	})
}

func (c *clusters) revoke() *cobra.Command {
	cmd := c.named("revoke NAME SERIAL", "End a kubeconfig and its open requests")
	return c.onCluster(cmd, func(cluster backendCluster, args []string) error {
		serial, err := cluster.revoke(args[0])
		if err != nil {
			return err
		}
		return say(cmd, "credential %s is revoked", printable(serial))
	})
}

func (c *clusters) revokeOwner() *cobra.Command {
	cmd := command("revoke-owner DID", "Shut an account out of all its clusters, for good")
	yes := addConsent(cmd)
	return c.withBackend(cmd, func(b backend, args []string) error {
		// A gateway would take an empty DID to mean the caller's own account.
		if err := api.CheckDID(args[0]); err != nil {
			return err
		}
		if err := b.revokeOwner(args[0], yes); err != nil {
			return err
		}
		return say(cmd, "%s is revoked", args[0])
	})
}
