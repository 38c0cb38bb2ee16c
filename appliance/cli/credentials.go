package cli

import (
	"errors"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/tenant"
)

func (c *clusters) kubeconfigCommand() *cobra.Command {
	ttl := duration(8 * time.Hour)
	issue := func(cmd *cobra.Command, from func(time.Duration) (api.Kubeconfig, error)) error {
		if ttl != 0 && time.Duration(ttl) < time.Minute {
			return errors.New("--ttl is too short: give at least 1m, or 0 for a kubeconfig that lasts until it is revoked")
		}
		issued, err := from(time.Duration(ttl))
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
	}
	cmd := c.on("kubeconfig NAME", "Print a new kubeconfig for a cluster", 0, func(t target, _ []string) error {
		return issue(t.cmd, func(ttl time.Duration) (api.Kubeconfig, error) {
			return t.daemon.Kubeconfig(t.cmd.Context(), t.Cluster, api.KubeconfigRequest{TTLSeconds: int64(ttl.Seconds())})
		})
	})
	cmd.Flags().Var(&ttl, "ttl", "how long it is valid; 0 is until it is revoked")
	return atGateway(cmd, func(g *gateway, args []string) error {
		return issue(cmd, func(ttl time.Duration) (api.Kubeconfig, error) { return g.kubeconfig(args[0], ttl) })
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
	var output format
	cmd := c.on("credentials NAME", "List the kubeconfigs that were issued for a cluster", 0, func(t target, _ []string) error {
		list, err := t.daemon.Credentials(t.cmd.Context(), t.Cluster)
		if err != nil {
			return err
		}
		rows := table{{"SERIAL", "SUBJECT", "CREATED", "EXPIRES", "STATE"}}
		for _, credential := range list.Items {
			expires, state := validity(credential.NotAfter, credential.Revoked)
			rows.add(credential.Serial, credential.Subject, moment(credential.CreatedAt), expires, state)
		}
		return output.print(t.cmd, list, rows)
	})
	output.add(cmd)
	return atGateway(cmd, func(g *gateway, args []string) error { return g.credentials(args[0], output) })
}

func (c *clusters) revoke() *cobra.Command {
	cmd := c.on("revoke NAME SERIAL", "End a kubeconfig and its open requests", 1, func(t target, args []string) error {
		revoked, err := t.daemon.Revoke(t.cmd.Context(), t.Cluster, args[0])
		if err != nil {
			return err
		}
		return say(t.cmd, "credential %s is revoked", revoked.Serial)
	})
	return atGateway(cmd, func(g *gateway, args []string) error {
		revoked, err := procedure[tenant.Revoked](g, tenant.RevokeKubeconfig, tenant.RevokeInput{Name: args[0], Serial: args[1]})
		if err != nil {
			return err
		}
		return say(cmd, "credential %s is revoked", printable(revoked.Serial))
	})
}

func (c *clusters) revokeOwner() *cobra.Command {
	var yes consent
	cmd := &cobra.Command{
		Use: "revoke-owner DID", Short: "Shut an account out of all its clusters, for good", Args: takes(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := api.CheckDID(args[0]); err != nil {
				return err
			}
			daemon, _, err := c.connect(cmd)
			if err == nil {
				err = askAboutOwner(cmd, daemon, yes, args[0])
			}
			if err == nil {
				err = daemon.RevokeIdentity(cmd.Context(), args[0])
			}
			if err != nil {
				return err
			}
			return say(cmd, "%s is revoked", args[0])
		},
	}
	yes.add(cmd)
	return atGateway(cmd, func(g *gateway, args []string) error {
		// The method would take no DID for the caller's own.
		if err := api.CheckDID(args[0]); err != nil {
			return err
		}
		if _, err := g.askAboutVolumes(yes, ""); err != nil {
			return err
		}
		if _, err := procedure[tenant.Revocations](g, tenant.RevokeIdentity, tenant.IdentityInput{DID: args[0]}); err != nil {
			return err
		}
		return say(cmd, "%s is revoked", args[0])
	})
}
