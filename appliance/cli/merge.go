package cli

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	execv1 "k8s.io/client-go/pkg/apis/clientauthentication/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"

	"github.com/berth/berth/appliance/api"
)

// renewMargin is how long before its end a merged context's certificate is replaced.
const renewMargin = 30 * time.Second

// A mergedContext is a cluster's entry in the user's kubeconfig. It has no key: kubectl runs Berth for one.
type mergedContext struct {
	cluster string
	// where are the flags that lead a later command to the same cluster.
	where []string
}

func (c *clusters) mergedContext(cmd *cobra.Command, name string) (m mergedContext, err error) {
	if m.cluster = name; c.owner != "" {
		m.where = []string{"--owner", c.owner}
	}
	// A token or a login stays where it is.
	if token, err := carriedToken(cmd); err != nil || token.URL != "" {
		return m, err
	}
	flag, path := "--state-dir", c.stateDir
	if c.kubeconfig != "" {
		flag, path = "--kubeconfig", c.kubeconfig
	}
	path, err = filepath.Abs(path)
	m.where = append(m.where, flag, path)
	return m, err
}

func (m mergedContext) name() string { return "berth-" + m.cluster }

func (m mergedContext) command() []string {
	return append([]string{"cluster", "kubeconfig", m.cluster}, m.where...)
}

// cacheOf returns the file in which a context of Berth's keeps its certificate, or "" for any other.
func (m mergedContext) cacheOf(file *clientcmdapi.Config) string {
	user := file.AuthInfos[m.name()]
	if ours := append(m.command(), "--renew"); user != nil && user.Exec != nil && len(user.Exec.Args) > len(ours) && slices.Equal(user.Exec.Args[:len(ours)], ours) {
		return user.Exec.Args[len(ours)]
	}
	return ""
}

// write adds the context and makes it the current one.
func (m mergedContext) write(issued api.Kubeconfig, request api.KubeconfigRequest) error {
	access, errAccess := readKubeconfig(issued.Kubeconfig)
	program, errProgram := os.Executable()
	caches, errCaches := os.UserCacheDir()
	paths := clientcmd.NewDefaultPathOptions()
	file, errFile := paths.GetStartingConfig()
	if err := errors.Join(errAccess, errProgram, errCaches, errFile); err != nil {
		return err
	}
	name := m.name()
	cache := cmp.Or(m.cacheOf(file), filepath.Join(caches, "berth", "credentials", name+"-"+rand.Text()[:8]+".json"))
	if _, err := keepCredential(cache, issued); err != nil {
		return err
	}
	args := append(m.command(), "--renew", cache, "--ttl", (time.Duration(request.TTLSeconds) * time.Second).String())
	if request.User != "" {
		args = append(args, "--user="+request.User, "--role="+string(request.Role))
	}
	file.Clusters[name] = &clientcmdapi.Cluster{Server: access.Host, TLSServerName: access.ServerName, CertificateAuthorityData: access.CAData}
	file.AuthInfos[name] = &clientcmdapi.AuthInfo{Exec: &clientcmdapi.ExecConfig{
		APIVersion: execv1.SchemeGroupVersion.String(), Command: program, Args: args, InteractiveMode: clientcmdapi.NeverExecInteractiveMode,
	}}
	file.Contexts[name], file.CurrentContext = &clientcmdapi.Context{Cluster: name, AuthInfo: name}, name
	return clientcmd.ModifyConfig(paths, *file, false)
}

// remove leaves alone a context of that name which leads elsewhere.
func (m mergedContext) remove() error {
	paths := clientcmd.NewDefaultPathOptions()
	file, err := paths.GetStartingConfig()
	if err != nil || m.cacheOf(file) == "" {
		return nil //nolint:nilerr // a kubeconfig that cannot be read has no context of ours
	}
	_ = os.Remove(m.cacheOf(file)) // its certificate ends with the cluster
	delete(file.Clusters, m.name())
	delete(file.AuthInfos, m.name())
	if delete(file.Contexts, m.name()); file.CurrentContext == m.name() {
		file.CurrentContext = ""
	}
	return clientcmd.ModifyConfig(paths, *file, false)
}

// keptCredential returns what keepCredential wrote, or nil if that is gone or about to end.
func keptCredential(cache string) []byte {
	var kept execv1.ExecCredential
	text, _ := os.ReadFile(cache) // then it does not decode
	if json.Unmarshal(text, &kept) != nil || kept.Status == nil || kept.Status.ExpirationTimestamp != nil && time.Until(kept.Status.ExpirationTimestamp.Time) <= 0 {
		return nil
	}
	return text
}

// keepCredential stores a kubeconfig's certificate in the form that kubectl takes from a program, since kubectl runs that for each command.
func keepCredential(cache string, issued api.Kubeconfig) ([]byte, error) {
	access, err := readKubeconfig(issued.Kubeconfig)
	if err != nil {
		return nil, err
	}
	certificates, err := certutil.ParseCertsPEM(access.CertData)
	if err != nil {
		return nil, fmt.Errorf("read the new kubeconfig: %w", err)
	}
	text, err := json.Marshal(execv1.ExecCredential{
		TypeMeta: metav1.TypeMeta{APIVersion: execv1.SchemeGroupVersion.String(), Kind: "ExecCredential"},
		Status: &execv1.ExecCredentialStatus{
			ClientCertificateData: string(access.CertData), ClientKeyData: string(access.KeyData),
			ExpirationTimestamp: new(metav1.NewTime(certificates[0].NotAfter.Add(-renewMargin))),
		},
	})
	if err = cmp.Or(err, os.MkdirAll(filepath.Dir(cache), 0o700), writePrivate(cache, text)); err != nil {
		return nil, fmt.Errorf("keep the certificate: %w", err)
	}
	return text, nil
}
