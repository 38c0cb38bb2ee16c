//go:build linux

package kube

import (
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/components/pki"
)

//go:embed audit-policy.yaml
var auditPolicy []byte

// The files under a cluster's pki directory, which never change.
const (
	serverCAFile       = "server-ca.crt"
	clientCAFile       = "client-ca.crt"
	clientCAKeyFile    = "client-ca.key"
	frontProxyCAFile   = "front-proxy-ca.crt"
	serviceAccountFile = "service-account.key"
	encryptionFile     = "encryption.yaml"
)

// The files under a slot's directory, which are written again at each start.
const (
	servingFile       = "serving.pem"
	aggregatorFile    = "aggregator.pem"
	kubeletClientFile = "kubelet-client.pem"
	auditPolicyFile   = "audit-policy.yaml"
	schedulerFile     = "scheduler.yaml"
	egressFile        = "egress.yaml"
)

// ErrMismatch reports an identity file that is not what the vault holds.
var ErrMismatch = errors.New("identity check failed")

// Files is a cluster's directory. Root writes all of it but the audit log; the cluster's user only reads.
// It holds nothing that cannot be made again from the vault.
type Files struct {
	Dir  string
	Slot string
	User int
}

func (f Files) identityFile(name string) string { return filepath.Join(f.Dir, "pki", name) }

func (f Files) slotFile(name string) string { return filepath.Join(f.Dir, "slot-"+f.Slot, name) }

// Log returns the path of a member's log, or of the audit log.
func (f Files) Log(member Member) string {
	if member == Audit {
		return f.slotFile("audit/audit.log")
	}
	return filepath.Join(f.Dir, "logs", fmt.Sprintf("%s-%s.log", member, f.Slot))
}

// identityFiles is compared by sha256 with what earlier releases wrote, so its bytes are a stored format.
func identityFiles(id *Identity) map[string][]byte {
	return map[string][]byte{
		serverCAFile:       id.ServerCA.CertPEM(),
		clientCAFile:       id.ClientCA.CertPEM(),
		clientCAKeyFile:    pki.KeyPEM(id.ClientCA.Key),
		frontProxyCAFile:   id.FrontProxyCA.CertPEM(),
		serviceAccountFile: pki.KeyPEM(id.ServiceAccount.Key),
		encryptionFile: fmt.Appendf(nil, `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: [secrets]
    providers:
      - secretbox:
          keys: [{name: key1, secret: %q}]
`, base64.StdEncoding.EncodeToString(id.SecretsKey)),
	}
}

// Verify compares each identity file with the bundle by sha256, and restores those that are missing.
// A file that differs is left as it is, and the error is ErrMismatch.
func (f Files) Verify(id *Identity) error {
	if err := f.makeDirs(); err != nil {
		return err
	}
	files := identityFiles(id)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		path := f.identityFile(name)
		found, err := os.ReadFile(path)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			err = f.write(path, files[name])
		case err != nil:
		case sha256.Sum256(found) != sha256.Sum256(files[name]):
			return fmt.Errorf("%w: the sha256 of %s is not that of the vault's copy", ErrMismatch, path)
		default:
			err = errors.Join(os.Chown(path, 0, f.User), os.Chmod(path, 0o640))
		}
		if err != nil {
			return fmt.Errorf("check the identity files: %w", err)
		}
	}
	return nil
}

// Restore writes every identity file from the bundle.
func (f Files) Restore(id *Identity) error {
	if err := f.makeDirs(); err != nil {
		return err
	}
	for name, content := range identityFiles(id) {
		if err := f.write(f.identityFile(name), content); err != nil {
			return fmt.Errorf("restore the identity files: %w", err)
		}
	}
	return nil
}

func (f Files) makeDirs() error {
	for _, dir := range []struct {
		path        string
		user, group int
	}{
		{f.Dir, 0, f.User}, {f.identityFile(""), 0, f.User}, {f.slotFile(""), 0, f.User},
		{filepath.Dir(f.Log(Audit)), f.User, f.User}, {filepath.Dir(f.Log(APIServer)), 0, 0},
	} {
		if err := errors.Join(os.MkdirAll(dir.path, 0o750), os.Chown(dir.path, dir.user, dir.group)); err != nil {
			return fmt.Errorf("make the cluster's directory: %w", err)
		}
	}
	return nil
}

// write replaces a file in one step, so that a reader or a full disk never meets half of it.
func (f Files) write(path string, content []byte) error {
	pending, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(0o640))
	if err != nil {
		return err
	}
	defer pending.Cleanup() //nolint:errcheck // it does nothing after the rename
	if _, err := pending.Write(content); err != nil {
		return err
	}
	if err := pending.Chown(0, f.User); err != nil {
		return err
	}
	return pending.CloseAtomicallyReplace()
}

// WriteSlot issues the members' certificates, which last for lifetime, and writes their configuration.
// Running members pick the new certificates up by themselves.
func (p *Plane) WriteSlot(lifetime time.Duration) error {
	id, notAfter := p.Identity, time.Now().Add(lifetime)
	var sample *pki.Pair
	files := map[string][]byte{auditPolicyFile: auditPolicy, egressFile: egressConfig(p.EgressSocket())}
	for _, leaf := range []struct {
		file string
		ca   *pki.Pair
		pki.Leaf
	}{
		{servingFile, id.ServerCA, pki.Leaf{Name: "members", Hosts: []string{p.Network.Address.String(), loopback}}},
		{aggregatorFile, id.FrontProxyCA, pki.Leaf{Name: aggregatorName}},
		{clientFile(ControllerManager), id.ClientCA, pki.Leaf{Name: "system:kube-controller-manager", Groups: []string{mastersGroup}}},
		{clientFile(Scheduler), id.ClientCA, pki.Leaf{Name: "system:kube-scheduler"}},
	} {
		leaf.NotAfter, leaf.Timeless = notAfter, true
		pair, err := leaf.ca.Issue(leaf.Leaf)
		if err != nil {
			return err
		}
		files[leaf.file], sample = pair.PEM(), pair
	}
	for _, member := range []Member{ControllerManager, Scheduler} {
		kubeconfig, err := pki.Kubeconfig{Name: "berth", Server: "https://" + p.address(APIServer), ServerCA: id.ServerCA, ClientFile: p.slotFile(clientFile(member))}.Marshal()
		if err != nil {
			return err
		}
		files[kubeconfigFile(member)] = kubeconfig
	}
	files[schedulerFile] = schedulerConfig(p.slotFile(kubeconfigFile(Scheduler)))

	// Each write waits for the disk, so they go side by side.
	var writes errgroup.Group
	for name, content := range files {
		writes.Go(func() error { return p.write(p.slotFile(name), content) })
	}
	if err := writes.Wait(); err != nil {
		return fmt.Errorf("write the control plane's certificates: %w", err)
	}
	p.issued = sample
	return nil
}

// Due reports whether WriteSlot should be called again.
func (p *Plane) Due(lifetime time.Duration) bool { return p.issued == nil || p.issued.Due(lifetime) }

// Left returns how long the members' certificates stay valid.
func (p *Plane) Left() time.Duration {
	if p.issued == nil {
		return 0
	}
	return time.Until(p.issued.Cert.NotAfter)
}

// writeKubeletClient issues a certificate that lasts as long as the apiserver runs, since that cuts every connection to a
// kubelet when the file changes. The members hold its authority's key, so an expiry would protect nothing.
func (p *Plane) writeKubeletClient() error {
	pair, err := p.Identity.ClientCA.Issue(pki.Leaf{Name: kubeletClientName, NotAfter: pki.Forever(), Timeless: true})
	if err == nil {
		err = p.write(p.slotFile(kubeletClientFile), pair.PEM())
	}
	if err != nil {
		return fmt.Errorf("write the apiserver's certificate for kubelets: %w", err)
	}
	return nil
}

func clientFile(member Member) string { return string(member) + ".pem" }

func kubeconfigFile(member Member) string { return string(member) + ".kubeconfig" }

func schedulerConfig(kubeconfig string) []byte {
	quoted, _ := json.Marshal(kubeconfig) // a string always encodes
	return fmt.Appendf(nil, `apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection: {kubeconfig: %s}
leaderElection: {leaderElect: false}
enableProfiling: false
enableContentionProfiling: false
podInitialBackoffSeconds: 1
podMaxBackoffSeconds: 1
`, quoted)
}

func egressConfig(socket string) []byte {
	return fmt.Appendf(nil, `apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection: {proxyProtocol: HTTPConnect, transport: {uds: {udsName: %q}}}
`, socket)
}
