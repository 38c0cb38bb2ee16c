//go:build linux

package system

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/init/internal/paths"
)

func kubeconfig() *cobra.Command {
	var host string
	cmd := &cobra.Command{
		Use:     "kubeconfig",
		Short:   "Print an admin kubeconfig for a machine that runs Berth's image",
		Example: "  ssh berth@HOST kubeconfig > admin.kubeconfig",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if _, err := machineStatus(cmd); err != nil {
				return errors.New("this command is for a machine that runs Berth's image; elsewhere, use admin.kubeconfig in the state directory")
			}
			// The address that SSH came to is one that the operator can reach.
			if connection := strings.Fields(os.Getenv("SSH_CONNECTION")); host == "" && len(connection) == 4 {
				host = connection[2]
			}
			var issued api.Kubeconfig
			daemon, err := client.New(paths.AdminKubeconfig)
			if err == nil {
				issued, err = daemon.AdminKubeconfig(cmd.Context(), host)
			}
			if apierrors.IsBadRequest(err) {
				return err
			} else if err != nil {
				return fmt.Errorf("the daemon is not ready: run `status --wait`, or see `system status` (%w)", err)
			}
			_, err = fmt.Fprint(cmd.OutOrStdout(), issued.Kubeconfig)
			return err
		},
	}
	cmd.Flags().StringVar(&host, "host", "", "the name or address to reach the machine at (default: the address that SSH came to)")
	return cmd
}
