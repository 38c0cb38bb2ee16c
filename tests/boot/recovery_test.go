//go:build vm

package boot_test

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

func TestRecovery(t *testing.T) {
	m, s := newMachine(t, 16), story{t}
	m.serveDHCP(t)
	ca, err := pki.NewCA("team")
	rig.Check(t, err)
	leaf, err := ca.Issue(pki.Leaf{Hosts: []string{"berth.test", "*.berth.test"}, NotAfter: pki.Forever(), Timeless: true})
	rig.Check(t, err)
	key, err := age.GenerateX25519Identity()
	rig.Check(t, err)
	files := fmt.Sprintf("ntp: {enabled: false}\nwrite_files: [{path: /etc/berth/tls/site.pem, content: %q}]\nberth:\n", leaf.PEM())
	boot := func(t *testing.T, settings string) {
		m.flash(t, "disk")
		m.forgetFirmware(t)
		m.cidata(t, "seed", m.userData(t, "pier", files+settings))
		m.powerOn(t, m.drive("disk", "virtio-blk-pci"), m.drive("seed", "ide-cd"), "-device i6300esb",
			"-smbios type=11,value=io.systemd.stub.kernel-cmdline-extra=unknown_nmi_panic")
		m.awaitSSH(t)
	}
	var kubeconfig, url, adminCA string

	s.step("a seed's file serves as the shared port's certificate", func(t *testing.T) {
		boot(t, slowStart+"  watchdog: false\n  clusters: [{name: demo}]\n  sharedPort: {url: 'https://berth.test', certFile: /etc/berth/tls/site.pem, keyFile: /etc/berth/tls/site.pem}\n")
		m.awaitDaemon(t)
		rig.Contains(t, m.ssh("status").must(t), "https://berth.test", "no copy of the appliance")
		m.expect(t, "Cluster +demo +Ready")
		url = m.ssh("cluster get demo -o json").must(t)
		_, url, _ = strings.Cut(url, `"url": "`)
		url, _, _ = strings.Cut(url, `"`)
		// The cluster's name leads nowhere here.
		text := m.ssh("cluster kubeconfig demo").must(t)
		kubeconfig = m.write(t, "demo.kubeconfig", strings.Replace(text, "server: "+url, fmt.Sprintf("server: https://%s\n    tls-server-name: %s", m.address(10), url[len("https://"):]), 1))
		m.kubectl(t, kubeconfig, "create", "configmap", "kept")
		adminCA = authority(t, m.write(t, "admin.kubeconfig", m.ssh("kubeconfig").must(t)))
		m.write(t, "backup", m.ssh("appliance backup --to - --recipient "+key.Recipient().String()).must(t))
		bundle := m.bundle(t)
		rig.Contains(t, bundle["hardware.txt"], "watchdog0/state\ninactive")
		for name, content := range bundle {
			if strings.Contains(content, strings.Fields(string(leaf.PEM()))[2]) {
				t.Errorf("%s has the seed's file", name)
			}
		}
	})
	s.step("it says why it restarted", func(t *testing.T) {
		m.monitor(t, "nmi")
		m.expect(t, "Restarted .* after a kernel panic: NMI")
		m.awaitSSH(t)
		rig.Contains(t, m.bundle(t)["logs/restart.log"], "Kernel panic - not syncing", "Call Trace")
	})
	s.step("a new disk restores the backup, with its key from SSH", func(t *testing.T) {
		m.cutPower()
		m.forgetHostKey(t)
		listener, err := net.Listen("tcp", m.address(1)+":0")
		rig.Check(t, err)
		defer listener.Close()
		go http.Serve(listener, http.FileServer(http.Dir(m.dir))) //nolint:errcheck // it ends with the listener
		boot(t, fmt.Sprintf("  restore: {from: 'http://%s/backup?signature=hidden'}\n", listener.Addr()))
		m.expect(t, "it is encrypted: send its age key")
		other, err := age.GenerateX25519Identity()
		rig.Check(t, err)
		rig.Contains(t, fmt.Sprint(m.sshInput(other.String(), "system restore").err()), "encrypted to another key")
		rig.Contains(t, m.sshInput(key.String(), "system restore").must(t), "Revoke again")
		m.awaitDaemon(t)
		m.kubectl(t, kubeconfig, "get", "configmap", "kept")
		m.kubectl(t, m.path("admin.kubeconfig"), "get", "cluster", "demo")
		rig.Contains(t, m.ssh("cluster get demo").must(t), url)
		if bundle := fmt.Sprint(m.bundle(t)); strings.Contains(bundle, "signature=hidden") || strings.Contains(bundle, key.String()) {
			t.Error("the support bundle has the backup's URL or its key")
		}
	})
	s.step("a reset does not bring the backup back", func(t *testing.T) {
		m.sshInput("pier\n", "system reset").must(t)
		m.awaitRestart(t)
		m.expect(t, "restore is ignored")
		m.forgetHostKey(t)
		m.awaitSSH(t)
		m.awaitDaemon(t)
		if now := authority(t, m.write(t, "new.kubeconfig", m.ssh("kubeconfig").must(t))); now == adminCA {
			t.Error("the machine has its old keys")
		}
	})
}
