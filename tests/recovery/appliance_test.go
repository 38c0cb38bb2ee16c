//go:build linux

// Package recovery loses a Berth's disk, and brings the appliance back from its backup.
package recovery

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"filippo.io/age"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

const domain = "berth.example.org"

func newKey(h *rig.Host) (recipient, file string) {
	key, err := age.GenerateX25519Identity()
	rig.Check(h.T, err)
	return key.Recipient().String(), h.File(key.String() + "\r\n")
}

// loseDisk leaves nothing of a daemon, which gets no warning.
func loseDisk(d *rig.Daemon) {
	d.Kill()
	rig.Check(d.T, errors.Join(d.Group().Remove(), os.RemoveAll(d.State), os.RemoveAll("/run/berth/"+d.Status.Appliance)))
}

func TestApplianceOutlivesItsDisk(t *testing.T) {
	t.Parallel()
	internet := rig.NewInternet(t)
	h, machine := internet.Connect(rig.NewHost(t)), rig.NewMachine(internet.BehindNAT())
	ca, err := pki.NewCA("team")
	rig.Check(t, err)
	h.Spares = true
	d := h.Serve(fmt.Sprintf(`{links: {addresses: [11.0.1.2]}, vault: {program: %q}, sharedPort: {url: "https://%s", certFile: %q, keyFile: %[3]q}}`,
		rig.BaoProgram(t), domain, h.Certificate(ca, domain, "*."+domain)))
	rig.Contains(t, d.Status.Backups, "no copy of the appliance is anywhere else")
	h.Berth("market", "up", "--wait")
	market := h.AwaitMarket(rig.Market.Ready)
	for _, line := range []string{"create web --vault --wait", "load-image web " + h.ProbeImage("probe"), "create idle --from web --wait"} {
		h.Berth(append([]string{"cluster"}, strings.Fields(line)...)...)
	}
	web, idle := h.ReachAtPort("web"), h.ReachAtPort("idle")
	idle.Kubectl("create", "secret", "generic", "kept", "--from-literal=word=sealed")
	h.Berth("cluster", "set", "idle", "--vault=false", "--wait")
	h.Berth("cluster", "sleep", "idle")
	vault := func(args ...string) string {
		cfg := web.Config()
		return h.Output(h.Command("curl", append([]string{"--silent", "--insecure", "--cert", h.File(string(cfg.CertData) + string(cfg.KeyData)), cfg.Host + "/v1/secret/data/db"}, args...)...))
	}
	rig.Contains(t, vault("--data", `{"data": {"password": "in-the-vault"}}`), "created_time")

	web.Join(machine, "desk")
	web.ApplyFlow("{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}}",
		`{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: app}, spec: {selector: {matchLabels: {app: app}}, template: {metadata: {labels: {app: app}}, spec: {
			terminationGracePeriodSeconds: 1, volumes: [{name: data, persistentVolumeClaim: {claimName: data}}],
			containers: [{name: app, image: probe, args: [serve], volumeMounts: [{name: data, mountPath: /data}]}]}}}}`)
	web.AwaitPod("app", nil)
	web.Kubectl("expose", "pod", "app-0", "--name=app", "--selector=app=app", "--port=8080")
	web.Kubectl("create", "ingress", "app", "--rule=/*=app:8080")
	hostOf := []string{"get", "ingress", "app", "-o", "jsonpath={.status.loadBalancer.ingress[0].hostname}"}
	web.AwaitKubectl(domain, hostOf...)
	name, url := web.Kubectl(hostOf...), h.Object("web").Status.URL
	web.Kubectl("exec", "app-0", "--", "/program", "write", "/data/note", "from before")

	t.Log("the backup wakes nothing, and the status counts it")
	file, admin := filepath.Join(t.TempDir(), "appliance.berth.age"), h.File(h.Output(h.Command("cat", h.Admin().Kubeconfig)))
	recipient, identity := newKey(h)
	h.Berth("appliance", "backup", "--to", file, "--recipient", recipient)
	if d.AwaitReady(); h.Object("idle").Phase() != api.PhaseSleeping || !strings.Contains(d.Status.Backups, "last backed up") {
		t.Errorf("idle is %s, and the status says %q", h.Object("idle").Phase(), d.Status.Backups)
	}
	web.Kubectl("exec", "app-0", "--", "/program", "write", "/data/note", "too late")
	web.Kubectl("create", "configmap", "late")
	h.BerthFails("cluster restore web --identity "+identity+" --from "+file, "berth appliance restore")

	loseDisk(d)
	h.BerthFails("appliance restore --from "+file, "--identity")
	restored := h.Run(h.Command(rig.Binary(), "appliance", "restore", "--from", file, "--identity", identity))
	rig.Contains(t, restored.Stdout+restored.Stderr, "is restored", "clusters: 2", "revoke those once more")
	again := h.Serve("")

	t.Log("the old kubeconfigs, names and DIDs work, and the machine comes back by itself")
	if again.Status.Appliance != d.Status.Appliance || h.Object("web").Status.URL != url || h.Object("idle").Phase() != api.PhaseSleeping {
		t.Errorf("the appliance is %+v, with %+v", again.Status, h.Object("web").Status)
	}
	(&rig.Cluster{Host: h, Kubeconfig: admin}).Kubectl("get", "clusters")
	web.AwaitKubectl("from before", "exec", "app-0", "--", "/program", "read", "/data/note")
	web.AwaitKubectl("!not found", "get", "configmap", "late")
	rig.Eventually(t, func() error {
		if _, body, err := h.Get("11.0.1.2:443", string(ca.CertPEM()), "https://"+name); !strings.Contains(body, "app-0 hears") {
			return fmt.Errorf("%s answers %q: %w", name, body, err)
		}
		return nil
	})
	rig.Contains(t, vault(), "in-the-vault")
	rig.Contains(t, idle.Kubectl("get", "secret", "kept", "-o", "go-template={{base64decode .data.word}}"), "sealed")
	rig.Contains(t, h.Berth("cluster", "images", "idle"), "probe")
	if now := h.AwaitMarket(rig.Market.Ready); now.Bidders[0].Status.DID != market.Bidders[0].Status.DID || now.Requesters[0].Status.DID != market.Requesters[0].Status.DID {
		t.Errorf("the market was %+v, and is %+v", market, now)
	}
	h.Berth("market", "check")
	h.Berth("cluster", "create", "new", "--wait")
	if again.AwaitReady(); len(again.Status.Alerts) > 0 {
		t.Errorf("the alerts are %q", again.Status.Alerts)
	}
}

func TestRestoreChangesNothingUnlessItSucceeds(t *testing.T) {
	t.Parallel()
	h, dir := rig.NewHost(t), t.TempDir()
	d := h.Serve(fmt.Sprintf("backups: [{name: whole, appliance: true, every: 2s, keep: 2, directory: %q}]", dir))
	c := h.Create("web")
	c.Kubectl("create", "configmap", "kept")
	file, ofCluster := filepath.Join(dir, "by-hand"), filepath.Join(dir, "cluster")
	h.Berth("cluster", "backup", "web", "--to", ofCluster)

	t.Log("a schedule keeps its number of them")
	before, _ := filepath.Glob(filepath.Join(dir, "appliance-"+d.Status.Appliance, "whole-*"))
	rig.Eventually(t, func() error {
		files, _ := filepath.Glob(filepath.Join(dir, "appliance-"+d.Status.Appliance, "whole-*"))
		if len(files) != 2 || len(before) > 0 && files[0] <= before[len(before)-1] {
			return fmt.Errorf("the backups are %q", files)
		}
		return os.Link(files[1], file)
	})
	h.BerthFails("appliance restore --from "+file, "already running")
	d.Stop()
	h.BerthFails("appliance restore --from "+file, "is not empty")
	rig.Check(t, os.RemoveAll(h.State))

	whole, err := os.ReadFile(file)
	rig.Check(t, err)
	changed := []byte(string(whole))
	changed[len(changed)/2] ^= 1
	for content, words := range map[string]string{
		string(whole[:len(whole)-100]): "cut or changed", string(changed): "cut or changed", "": "it is empty",
		strings.Replace(string(whole), "berth-appliance 1", "berth-appliance 2", 1): "run the newer Berth",
	} {
		h.BerthFails("appliance restore --from "+h.File(content), words)
		if left, _ := os.ReadDir(h.State); len(left) > 1 {
			t.Errorf("a file that is refused (%s) leaves %v", words, left)
		}
	}
	h.BerthFails("appliance restore --from "+ofCluster, "berth cluster restore")

	t.Log("a restore that is killed is not served, and can be run again")
	killed := h.Command(rig.Binary(), "appliance", "restore", "--from", "-")
	input, err := killed.StdinPipe()
	rig.Check(t, err)
	h.Start(killed)
	// The input never ends, so the restore waits for the checksum.
	go input.Write(whole) //nolint:errcheck // the process is killed
	rig.Eventually(t, func() error {
		var stamp struct{ Restoring string }
		if text, _ := os.ReadFile(filepath.Join(h.State, "berth.json")); json.Unmarshal(text, &stamp) != nil || stamp.Restoring != "databases" {
			return fmt.Errorf("the stamp is %s", text)
		}
		return nil
	})
	_, _ = killed.Process.Signal(syscall.SIGKILL), killed.Wait()
	h.Fails(h.ServeCommand(""), "did not finish")
	h.Berth("appliance", "restore", "--from", file)
	h.Serve("")
	c.AwaitKubectl("kept", "get", "configmap", "kept")
}

// It has outlived the machine, so the backup is the older of the two.
func TestRestoreKeepsAnExternalDatabase(t *testing.T) {
	t.Parallel()
	h, file := rig.NewHost(t), filepath.Join(t.TempDir(), "appliance")
	d := h.Serve(fmt.Sprintf("postgres: {url: %q}", rig.NewHost(t).Serve("").LendPostgres("secret")))
	c := h.Create("web")
	h.Berth("appliance", "backup", "--to", file)
	c.Kubectl("create", "configmap", "later")
	loseDisk(d)
	rig.Contains(t, h.Run(h.Command(rig.Binary(), "appliance", "restore", "--from", file)).Stderr, "were kept as they are")
	h.Serve("")
	c.AwaitKubectl("later", "get", "configmap", "later")
}
