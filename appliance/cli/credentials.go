package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	certutil "k8s.io/client-go/util/cert"

	"github.com/berth/berth/components/pki"

	"github.com/kballard/go-shellquote"
	"github.com/spf13/cobra"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/berth/berth/appliance/api"
)

func (c *clusters) kubeconfigCommand() *cobra.Command {
	var request api.KubeconfigRequest
	ttl := duration(8 * time.Hour)
	cmd := c.named("kubeconfig NAME", "Print a new kubeconfig for a cluster")
	cmd.Flags().Var(&ttl, "ttl", "how long it is valid; 0 is until it is revoked")
	cmd.Flags().StringVar(&request.User, "user", "", "the `name` under which the cluster and its audit log know the holder")
	cmd.Flags().StringVar((*string)(&request.Role), "role", "", "that user's `role`: view, edit or admin")
	cmd.Flags().BoolVar(&request.OIDC, "oidc", false, "leave out the credential, and sign in with the cluster's OIDC provider")
	merge := cmd.Flags().Bool("merge", false, "add the context berth-NAME, which renews itself, to your own kubeconfig, and use it")
	cache := cmd.Flags().String("renew", "", "print the credential of a merged context, which this `file` keeps")
	_ = cmd.Flags().MarkHidden("renew") // the flag exists
	cmd.MarkFlagsMutuallyExclusive("oidc", "merge")
	cmd.MarkFlagsMutuallyExclusive("oidc", "user")
	return c.withBackend(cmd, func(b backend, args []string) error {
		if kept := keptCredential(*cache); kept != nil {
			return say(cmd, "%s", kept)
		}
		if ttl != 0 && time.Duration(ttl) < time.Minute {
			return errors.New("--ttl is too short: give at least 1m, or 0 for a kubeconfig that lasts until it is revoked")
		}
		request.TTLSeconds, request.Role = int64(time.Duration(ttl).Seconds()), api.Role(strings.ToLower(string(request.Role)))
		if err := request.Check(); err != nil {
			return err
		}
		cluster, err := b.cluster(args[0])
		if err != nil {
			return err
		}
		issued, err := cluster.kubeconfig(request)
		switch {
		case err != nil:
			return err
		case *cache != "":
			kept, err := keepCredential(*cache, issued)
			if err != nil {
				return err
			}
			return say(cmd, "%s", kept)
		case *merge:
			merged, err := c.mergedContext(cmd, args[0])
			if err = cmp.Or(err, merged.write(issued, request)); err != nil {
				return fmt.Errorf("merge the context %s: %w", merged.name(), err)
			}
			return say(cmd, "kubectl now uses the context %s", merged.name())
		case !request.OIDC:
			cmd.PrintErrf("serial %s, valid until %s\n", issued.Serial, endOf(issued))
		}
		_, err = io.WriteString(cmd.OutOrStdout(), issued.Kubeconfig)
		return err
	}, "oidc")
}

// endOf reads the certificate, which ends with the token that it was issued to, if that is sooner than asked.
func endOf(issued api.Kubeconfig) string {
	if access, err := readKubeconfig(issued.Kubeconfig); err == nil {
		if found, err := certutil.ParseCertsPEM(access.CertData); err == nil && found[0].NotAfter.Before(pki.Forever()) {
			return moment(found[0].NotAfter)
		}
	}
	return "it is revoked"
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

func (c *clusters) vault() *cobra.Command {
	ttl := duration(8 * time.Hour)
	cmd := c.named("vault NAME", "Write a new certificate for a cluster's vault, and print the environment with which bao uses it")
	dir := cmd.Flags().String("dir", "", "the `directory` that gets vault-ca.crt and vault-client.pem")
	cmd.Flags().Var(&ttl, "ttl", "how long it is valid; 0 is until it is revoked")
	return c.onCluster(cmd, func(cluster backendCluster, _ []string) error {
		if err := cluster.checkVault(); err != nil {
			return err
		}
		if ttl != 0 && time.Duration(ttl) < time.Minute {
			return errors.New("--ttl is too short: give at least 1m, or 0 for a certificate that lasts until it is revoked")
		}
		if *dir == "" {
			return errors.New("say where the certificate and its key should be kept, with --dir")
		}
		home, err := filepath.Abs(*dir)
		if err == nil {
			err = os.MkdirAll(home, 0o700)
		}
		if err != nil {
			return fmt.Errorf("make --dir: %w", err)
		}
		issued, err := cluster.kubeconfig(api.KubeconfigRequest{TTLSeconds: int64(time.Duration(ttl).Seconds())})
		if err != nil {
			return err
		}
		cmd.PrintErrf("serial %s\n", issued.Serial)
		return writeVaultAccess(cmd, home, issued.Kubeconfig)
	})
}

// readKubeconfig takes only what is written in a kubeconfig itself. A gateway wrote it, so no file or program that it names is opened.
func readKubeconfig(text string) (*rest.Config, error) {
	parsed, err := clientcmd.Load([]byte(text))
	if err != nil {
		return nil, fmt.Errorf("read the new kubeconfig: %w", err)
	}
	current := parsed.Contexts[parsed.CurrentContext]
	if current == nil || parsed.Clusters[current.Cluster] == nil || parsed.AuthInfos[current.AuthInfo] == nil {
		return nil, errors.New("the new kubeconfig names no cluster and user")
	}
	server, user := parsed.Clusters[current.Cluster], parsed.AuthInfos[current.AuthInfo]
	return &rest.Config{Host: server.Server, TLSClientConfig: rest.TLSClientConfig{
		ServerName: server.TLSServerName, CAData: server.CertificateAuthorityData, CertData: user.ClientCertificateData, KeyData: user.ClientKeyData,
	}}, nil
}

// writeVaultAccess gives a kubeconfig the form that bao reads.
func writeVaultAccess(cmd *cobra.Command, dir, kubeconfig string) error {
	access, err := readKubeconfig(kubeconfig)
	if err != nil {
		return err
	}
	ca, client := filepath.Join(dir, "vault-ca.crt"), filepath.Join(dir, "vault-client.pem")
	for path, content := range map[string][]byte{ca: access.CAData, client: slices.Concat(access.CertData, access.KeyData)} {
		if err := writePrivate(path, content); err != nil {
			return fmt.Errorf("keep the certificate: %w", err)
		}
	}
	return say(cmd, "export BAO_ADDR=%s\nexport BAO_CACERT=%s\nexport BAO_CLIENT_CERT=%s\nexport BAO_CLIENT_KEY=%[3]s",
		shellquote.Join(access.Host), shellquote.Join(ca), shellquote.Join(client))
}

// writePrivate replaces a file, since one that exists would keep its mode.
func writePrivate(path string, content []byte) error {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.WriteFile(path, content, 0o600)
}
