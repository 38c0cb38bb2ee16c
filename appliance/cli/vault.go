package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/kballard/go-shellquote"
	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/berth/berth/appliance/api"
)

func (c *clusters) vault() *cobra.Command {
	var dir string
	ttl := duration(8 * time.Hour)
	cmd := c.named("vault NAME", "Write a new certificate for a cluster's vault, and print the environment with which bao uses it")
	cmd.Flags().StringVar(&dir, "dir", "", "the `directory` that gets vault-ca.crt and vault-client.pem")
	cmd.Flags().Var(&ttl, "ttl", "how long it is valid; 0 is until it is revoked")
	return c.onCluster(cmd, func(cluster backendCluster, _ []string) error {
		if err := cluster.checkVault(); err != nil {
			return err
		}
		if ttl != 0 && time.Duration(ttl) < time.Minute {
			return errors.New("--ttl is too short: give at least 1m, or 0 for a certificate that lasts until it is revoked")
		}
		if dir == "" {
			return errors.New("say where the certificate and its key should be kept, with --dir")
		}
		home, err := filepath.Abs(dir)
		if err == nil {
			err = os.MkdirAll(home, 0o700)
		}
		if err != nil {
			return fmt.Errorf("make --dir: %w", err)
		}
		issued, err := cluster.kubeconfig(time.Duration(ttl))
		if err != nil {
			return err
		}
		cmd.PrintErrf("serial %s\n", issued.Serial)
		return writeVaultAccess(cmd, home, issued.Kubeconfig)
	})
}

// writeVaultAccess gives a kubeconfig the form that bao reads.
func writeVaultAccess(cmd *cobra.Command, dir, kubeconfig string) error {
	// A gateway wrote it, so no file or program that it names is opened.
	parsed, err := clientcmd.Load([]byte(kubeconfig))
	if err != nil {
		return fmt.Errorf("read the new kubeconfig: %w", err)
	}
	current := parsed.Contexts[parsed.CurrentContext]
	if current == nil || parsed.Clusters[current.Cluster] == nil || parsed.AuthInfos[current.AuthInfo] == nil {
		return errors.New("the new kubeconfig names no cluster and user")
	}
	server, user := parsed.Clusters[current.Cluster], parsed.AuthInfos[current.AuthInfo]
	ca, client := filepath.Join(dir, "vault-ca.crt"), filepath.Join(dir, "vault-client.pem")
	for path, content := range map[string][]byte{ca: server.CertificateAuthorityData, client: slices.Concat(user.ClientCertificateData, user.ClientKeyData)} {
		if err := writePrivate(path, content); err != nil {
			return fmt.Errorf("keep the certificate: %w", err)
		}
	}
	return say(cmd, "export BAO_ADDR=%s\nexport BAO_CACERT=%s\nexport BAO_CLIENT_CERT=%s\nexport BAO_CLIENT_KEY=%[3]s",
		shellquote.Join(server.Server), shellquote.Join(ca), shellquote.Join(client))
}

// writePrivate replaces a file, since one that exists would keep its mode.
func writePrivate(path string, content []byte) error {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.WriteFile(path, content, 0o600)
}

// vaultProgress says how far the vault of a Ready cluster is.
func vaultProgress(cluster *api.Cluster) (step string, done bool, err error) {
	vault := cluster.Condition(api.ConditionVaultReady)
	if vault.Reason == api.ReasonVaultFailed {
		err = fmt.Errorf("cluster %s is Ready, but %s", cluster.Name, printable(vault.Message))
	}
	return fmt.Sprintf("%s: %s", cluster.Phase(), vault.Message), false, err
}

func awaitsVault(cluster *api.Cluster) bool {
	return cluster.Spec.Vault && cluster.Condition(api.ConditionVaultReady).Status == metav1.ConditionFalse
}
