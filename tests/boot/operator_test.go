//go:build vm

package boot_test

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/berth/berth/tests/internal/rig"
)

// sshWith runs OpenSSH. It trusts the first host key that it sees, and refuses any other after that.
func (m *machine) sshWith(stdin string, args ...string) result {
	return run(stdin, append([]string{"ssh", "-F", "/dev/null", "-o", "BatchMode=yes", "-o", "IdentitiesOnly=yes", "-o", "IdentityAgent=none",
		"-o", "ConnectTimeout=60", "-o", "ServerAliveInterval=30", "-o", "LogLevel=ERROR",
		"-o", "StrictHostKeyChecking=accept-new", "-o", "UserKnownHostsFile=" + m.path("known_hosts")}, args...)...)
}

func (m *machine) login() string { return "berth@" + m.address(10) }

func (m *machine) ssh(command string) result { return m.sshInput("", command) }

func (m *machine) sshInput(stdin, command string) result {
	return m.sshWith(stdin, "-i", m.path("key"), m.login(), command)
}

// awaitSSH waits until the machine takes commands, and returns the fingerprint that its console and ssh agree on.
func (m *machine) awaitSSH(t testing.TB) string {
	t.Helper()
	fingerprint := m.expect(t, `Host key +(SHA256:\S+)`)
	m.expect(t, `Addresses +`+m.address(10))
	m.ssh("system status").must(t)
	rig.Contains(t, run("", "ssh-keygen", "-l", "-f", m.path("known_hosts")).must(t), fingerprint)
	return fingerprint
}

func (m *machine) forgetHostKey(t testing.TB) { rig.Check(t, os.Remove(m.path("known_hosts"))) }

func (m *machine) awaitDaemon(t testing.TB) {
	t.Helper()
	m.expect(t, "State +Running")
}

// kubeconfig waits for a cluster, and returns a file with a new credential for it.
func (m *machine) kubeconfig(t testing.TB, cluster string) string {
	t.Helper()
	m.expect(t, "Cluster +"+cluster+" +Ready")
	return m.write(t, cluster+".kubeconfig", m.ssh("cluster kubeconfig "+cluster).must(t))
}

// kubectl retries, since a cluster that is starting again or short of processor time may turn a request away.
func (m *machine) kubectl(t testing.TB, kubeconfig string, args ...string) string {
	t.Helper()
	var last result
	m.eventually(t, 2*time.Second, func() error {
		last = kubectl(kubeconfig, args...)
		return last.err()
	})
	return last.stdout
}

// authority returns the CA certificate in a kubeconfig.
func authority(t testing.TB, kubeconfig string) string {
	cfg, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	rig.Check(t, err)
	rig.Contains(t, string(cfg.CAData), "BEGIN CERTIFICATE")
	return string(cfg.CAData)
}

// bundle returns the files of a support bundle.
func (m *machine) bundle(t testing.TB) map[string]string {
	t.Helper()
	unpacked, err := gzip.NewReader(strings.NewReader(m.ssh("system support-bundle").must(t)))
	rig.Check(t, err)
	files := map[string]string{}
	for archive := tar.NewReader(unpacked); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		rig.Check(t, err)
		text, err := io.ReadAll(archive)
		rig.Check(t, err)
		files[strings.TrimPrefix(header.Name, "berth-support/")] = string(text)
	}
}
