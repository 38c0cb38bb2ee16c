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
	cmd := c.on("kubeconfig NAME", "Print a new kubeconfig for a cluster", 0, func(t target, _ []string) error {
		if ttl != 0 && time.Duration(ttl) < time.Minute {
			return errors.New("--ttl is too short: give at least 1m, or 0 for a kubeconfig that lasts until it is revoked")
		}
		issued, err := t.daemon.Kubeconfig(t.cmd.Context(), t.Cluster, api.KubeconfigRequest{TTLSeconds: int64(time.Duration(ttl).Seconds())})
		if err != nil {
			return err
		}
		until := "it is revoked"
		if ttl != 0 {
			until = moment(time.Now().Add(time.Duration(ttl)))
		}
		t.cmd.PrintErrf("serial %s, valid until %s\n", issued.Serial, until)
		_, err = io.WriteString(t.cmd.OutOrStdout(), issued.Kubeconfig)
		return err
	})
	cmd.Flags().Var(&ttl, "ttl", "how long it is valid; 0 is until it is revoked")
	return cmd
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
			expires, state := "never", "valid"
			if credential.NotAfter != nil {
				if expires = moment(*credential.NotAfter); time.Now().After(*credential.NotAfter) {
					state = "expired"
				}
			}
			if credential.Revoked {
				state = "revoked"
			}
			rows.add(credential.Serial, credential.Subject, moment(credential.CreatedAt), expires, state)
		}
		return output.print(t.cmd, list, rows)
	})
	output.add(cmd)
	return cmd
}

func (c *clusters) revoke() *cobra.Command {
	return c.on("revoke NAME SERIAL", "End a kubeconfig and its open requests", 1, func(t target, args []string) error {
		revoked, err := t.daemon.Revoke(t.cmd.Context(), t.Cluster, args[0])
		if err != nil {
			return err
		}
		return say(t.cmd, "credential %s is revoked", revoked.Serial)
	})
}

func (c *clusters) revokeOwner() *cobra.Command {
	return &cobra.Command{
		Use: "revoke-owner DID", Short: "Shut an account out of all its clusters, for good", Args: takes(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := api.CheckDID(args[0]); err != nil {
				return err
			}
			daemon, _, err := c.connect(cmd)
			if err == nil {
				err = daemon.RevokeIdentity(cmd.Context(), args[0])
			}
			if err != nil {
				return err
			}
			return say(cmd, "%s is revoked", args[0])
		},
	}
}
