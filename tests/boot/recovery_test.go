//go:build vm

package boot_test

import (
	"fmt"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

func TestRecovery(t *testing.T) {
	m, s := newMachine(t, 16), story{t}
	m.serveDHCP(t)
	router, desk := m.neighbours(t)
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
	var kubeconfig, url, adminCA, ingress, dids string
	// The market has a bidder and a gateway, each with a DID.
	readDIDs := func(t *testing.T) string {
		m.eventually(t, 5*time.Second, func() error { return m.ssh("market check").err() })
		found := regexp.MustCompile(`did:(plc|web):[\w.%-]+`).FindAllString(m.ssh("market status -o json").must(t), -1)
		slices.Sort(found)
		return strings.Join(slices.Compact(found), " ")
	}

	s.step("a seed's file serves as the shared port's certificate", func(t *testing.T) {
		boot(t, slowStart+"  watchdog: false\n  clusters: [{name: demo}]\n  sharedPort: {url: 'https://berth.test', certFile: /etc/berth/tls/site.pem, keyFile: /etc/berth/tls/site.pem}\n")
		m.awaitDaemon(t)
		rig.Contains(t, m.ssh("status").must(t), "https://berth.test", "no copy of the appliance")
		url = m.expect(t, `Cluster +demo +Ready +(https://\S+berth.test)`)
		// The cluster's name leads nowhere here.
		text := m.ssh("cluster kubeconfig demo").must(t)
		kubeconfig = m.write(t, "demo.kubeconfig", strings.Replace(text, "server: "+url, fmt.Sprintf("server: https://%s\n    tls-server-name: %s", m.address(10), url[len("https://"):]), 1))
		m.kubectl(t, kubeconfig, "create", "configmap", "kept")
		adminCA = authority(t, m.write(t, "admin.kubeconfig", m.ssh("kubeconfig").must(t)))
	})
	s.step("it gets a volume, an Ingress and a market", func(step *testing.T) {
		router.Remote = m.path("admin.kubeconfig")
		c := &rig.Cluster{Host: router, Name: "demo", Kubeconfig: kubeconfig}
		c.Berth("cluster", "load-image", "demo", c.ProbeImage("probe"))
		c.Join(desk, "desk")
		// An emulated processor takes too long for the schemas that kubectl would validate with.
		m.kubectl(step, kubeconfig, "apply", "--server-side", "--validate=false", "-f", m.write(step, "app.yaml", `---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}}
---
{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: app}, spec: {selector: {matchLabels: {app: app}}, template: {metadata: {labels: {app: app}}, spec: {
				terminationGracePeriodSeconds: 1, volumes: [{name: data, persistentVolumeClaim: {claimName: data}}],
				containers: [{name: app, image: probe, args: [serve], volumeMounts: [{name: data, mountPath: /data}]}]}}}}`))
		m.kubectl(step, kubeconfig, "exec", "app-0", "--", "/program", "write", "/data/note", "from before")
		c.Kubectl("expose", "pod", "app-0", "--name=app", "--selector=app=app", "--port=8080")
		c.Kubectl("create", "ingress", "app", "--rule=/*=app:8080")
		hostOf := []string{"get", "ingress", "app", "-o", "jsonpath={.status.loadBalancer.ingress[0].hostname}"}
		c.AwaitKubectl("berth.test", hostOf...)
		ingress = c.Kubectl(hostOf...)
		m.ssh("market up --wait --timeout 15m").must(step)
		dids = readDIDs(step)
		rig.Contains(step, dids, "did:plc:")
	})
	s.step("the backup is taken, and the support bundle has no secret", func(t *testing.T) {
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
		m.mayCrash = true
		m.monitor(t, "nmi")
		m.skipPast(t, "Kernel panic")
		m.skipPast(t, "BdsDxe: starting")
		m.mayCrash = false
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
		rig.Contains(t, m.kubectl(t, kubeconfig, "exec", "app-0", "--", "/program", "read", "/data/note"), "from before")
		m.eventually(t, 2*time.Second, func() error {
			if _, body, err := router.Get(m.address(10)+":443", string(ca.CertPEM()), "https://"+ingress); !strings.Contains(body, "app-0 hears") {
				return fmt.Errorf("%s answers %q: %w", ingress, body, err)
			}
			return nil
		})
		if now := readDIDs(t); now != dids {
			t.Errorf("the DIDs were %s, and are %s", dids, now)
		}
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
