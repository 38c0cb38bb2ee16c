//go:build vm

package boot_test

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/tests/internal/rig"
)

// `make test-update-long` runs the tests in this file.

func plainMachine(t *testing.T, number int, settings string) *machine {
	m := newMachine(t, number)
	m.serveDHCP(t)
	m.flash(t, "disk")
	m.cidata(t, "seed", m.userData(t, "plain", "ntp: {enabled: false}\nberth:\n"+slowStart+settings))
	m.powerOn(t, m.drive("disk", "virtio-blk-pci"), m.drive("seed", "virtio-blk-pci"))
	m.awaitSSH(t)
	return m
}

func migrating(d *description) { d.Formats["tables.records"]++ }

// brokenKubernetes returns a change after which the daemon finds its Kubernetes, whose programs end at once.
func brokenKubernetes() (version, change string) {
	version = config.Default().Kubernetes.Version
	return version, "for member in apiserver controller-manager scheduler; do install -D usr/bin/cp usr/lib/berth/kubernetes/" + version + "/kube-$member; done"
}

func TestUpdateWithACluster(t *testing.T) {
	t.Parallel()
	m, s := plainMachine(t, 8, "  clusters: [{name: demo}]\n"), story{t}
	demo := m.kubeconfig(t, "demo")
	m.kubectl(t, demo, "create", "configmap", "before")
	// The console can show the status from before a restart, so it is the cluster that is asked.
	serves := func(t *testing.T) {
		rig.Contains(t, m.kubectl(t, demo, "get", "configmaps"), "before")
		m.expect(t, "Cluster +demo +Ready")
	}

	s.step("a migration whose cluster does not come back leaves the data as it was", func(t *testing.T) {
		m.ssh("system rollback").mustFail(t, "no earlier root")
		version, impostors := brokenKubernetes()
		m.update(t, m.build(t, release{version: "stuck", change: impostors, describe: func(d *description) {
			migrating(d)
			d.Kubernetes = []string{version}
		}}), "--timeout 1h")
		m.expect(t, "Update +The update to stuck is on trial: these clusters are not Ready: demo")
		m.ssh("cluster create during").must(t)
		m.ssh("system update /usr/bin/berth").mustFail(t, "an update is on trial")
		m.ssh("system rollback").must(t)
		m.awaitRestart(t)
		rig.Contains(t, m.awaitUndone(t, "stuck"), "`system rollback` was run; the data is as it was")
		serves(t)
		m.ssh("cluster get during").mustFail(t, "during")
		m.ssh("system rollback").mustFail(t, "failed its trial")
	})
	s.step("a root without the cluster's Kubernetes is kept", func(t *testing.T) {
		m.update(t, m.build(t, release{version: "next"}), "--timeout 1h")
		m.expect(t, "Update +The update to next was kept")
		m.kubectl(t, demo, "apply", "-f", m.write(t, "after", `{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "after"}}`))
		rig.Contains(t, m.bundle(t)["logs/init.log"], "version=next migrates=false clusters=[default/demo]")
	})
	s.step("a rollback keeps what was written since", func(t *testing.T) {
		m.ssh("system rollback --timeout 1h").must(t)
		m.awaitRestart(t)
		m.expect(t, "Update +The rollback to .* was kept")
		rig.Contains(t, m.kubectl(t, demo, "get", "configmaps"), "before", "after")
		m.ssh("cluster stop demo --wait").must(t)
	})
	s.step("there is no rollback across a migration", func(t *testing.T) {
		m.update(t, m.build(t, release{version: "migrated", describe: migrating}), "")
		m.expect(t, "Update +The update to migrated was kept")
		m.ssh("system rollback").mustFail(t, "the data was migrated")
	})
}

// The machine first moves to a root that has Kubernetes as the first release had it.
func TestUpdateKeepsTheFirstKubernetes(t *testing.T) {
	t.Parallel()
	m, s := plainMachine(t, 15, "  spares: 0\n"), story{t}
	moveTo := func(t *testing.T, r release) {
		m.update(t, m.build(t, r), "--timeout 1h")
		m.expect(t, "Update +The update to "+r.version+" was kept")
	}
	var old string
	s.step("a cluster runs from the root's programs", func(t *testing.T) {
		m.awaitDaemon(t)
		moveTo(t, release{version: "first", describe: func(d *description) { d.Kubernetes = []string{"1.34.3"} },
			change: "install -D " + rig.FirstGuest(t) + " usr/lib/berth/guest/guest.qcow2; install -Dt usr/lib/berth/kubernetes/1.34.3 " +
				rig.ProgramOf("1.34.3", "kube-{apiserver,controller-manager,scheduler}")})
		m.ssh("cluster create old --version 1.34.3").must(t)
		old = m.kubeconfig(t, "old")
		m.kubectl(t, old, "create", "configmap", "before")
	})
	s.step("an update keeps them, and the nodes' programs", func(t *testing.T) {
		moveTo(t, release{version: "second", change: "cp -a " + imageAbsolute(t) + "/picked/root/usr/bin/qemu-img usr/bin"})
		rig.Contains(t, m.bundle(t)["logs/init.log"], `msg="copied the nodes' programs from the other root partition" version=1.34.3`)
	})
	s.step("they outlast their root", func(t *testing.T) {
		moveTo(t, release{version: "third"})
		rig.Contains(t, m.kubectl(t, old, "get", "configmaps"), "before")
	})
}

func TestUpdateThatNeverReachesBerth(t *testing.T) {
	t.Parallel()
	m, s := plainMachine(t, 9, ""), story{t}
	m.mayCrash = true
	for _, c := range []struct {
		release
		says string
	}{
		{release{version: "initless", change: emptyRoot}, "Berth cannot start"},
		{release{version: "panicking", change: emptyRoot, option: "rdinit=/none"}, "Kernel panic"},
		{release{version: "hanging", change: `rm usr/bin/berth; printf '#!/bin/sh\necho "<2>it hangs" >/dev/kmsg; read -r line </dev/tty2\n' >usr/bin/berth; chmod +x usr/bin/berth`}, "softdog: Initiating system reboot"},
	} {
		s.step(c.version, func(t *testing.T) {
			m.update(t, m.build(t, c.release), "")
			m.skipPast(t, c.says)
			rig.Contains(t, m.awaitUndone(t, c.version), "its trial boot ended early")
		})
	}
}

func TestUpdateDrains(t *testing.T) {
	t.Parallel()
	m := plainMachine(t, 10, "")
	m.awaitDaemon(t)
	m.ssh("market up --wait --timeout 15m").must(t)
	m.ssh("vm rent inner --memory 512M --boot-timeout 1h --wait=false").must(t)
	awaitGuest := func() {
		t.Helper()
		m.eventually(t, 5*time.Second, func() error {
			if status := m.ssh("market status -o json"); !strings.Contains(status.stdout, `"state": "Running"`) || strings.Contains(m.ssh("status").stdout, "is stopped") {
				return errors.New("the guest does not run")
			}
			return nil
		})
	}
	// These releases have no guest image, so a guest that is sold and has yet to start never would.
	awaitGuest()
	withQEMU := "cp -a " + imageAbsolute(t) + "/picked/root/usr/bin/qemu-* usr/bin"

	// Without a flag, the guest outlives the update.
	m.ssh("system update " + m.serve(t, m.build(t, release{version: "between", change: withQEMU}))).must(t)
	m.awaitRestart(t)
	m.expect(t, "Update +The update to between was kept")
	awaitGuest()

	url, images := m.serve(t, m.build(t, release{version: "next", change: withQEMU})), kernelImages(t, m.path("disk"))
	done := make(chan result, 1)
	go func() { done <- m.ssh("system update --drain " + url) }()
	m.expect(t, "Bidder +.*Suspended, 1 guests")
	if len(done) > 0 || !slices.Equal(kernelImages(t, m.path("disk")), images) {
		t.Fatal("the update did not wait for the guest")
	}
	m.ssh("vm release inner").must(t)
	drained := <-done
	drained.must(t)
	rig.Contains(t, drained.stderr, "waiting for 1 guest(s) to end")
	m.awaitRestart(t)
	m.expect(t, "Update +The update to next was kept")
	m.eventually(t, 5*time.Second, func() error {
		if status := m.ssh("market status -o json"); status.code != 0 || strings.Contains(status.stdout, `"suspend": true`) {
			return errors.New("the market is still suspended")
		}
		return nil
	})
}

func imageAbsolute(t testing.TB) string {
	return strings.TrimSpace(run("", "realpath", imageWork).must(t))
}

func TestUpdateOfTheTPM(t *testing.T) {
	t.Parallel()
	m, hardware := secureMachine(t, 11)
	s := story{t}
	m.powerOn(t, hardware...)
	hostKey := m.awaitSSH(t)
	void := m.ssh("system recovery-key").must(t)
	key := m.ssh("system recovery-key --replace").must(t)
	m.ssh("system unlock").mustFail(t, "is not locked")

	s.step("another TPM takes the recovery key", func(t *testing.T) {
		m.cutPower()
		rig.Check(t, os.RemoveAll(m.path("tpm")))
		m.forgetHostKey(t)
		m.powerOn(t, hardware...)
		m.expect(t, "Problem .*/dev/vda7 is locked: its key was sealed by another TPM")
		m.awaitSSH(t)
		m.sshInput("open sesame\n", "system unlock").mustFail(t, "8 groups of 8")
		m.sshInput(void, "system unlock").mustFail(t, "is not the recovery key")
		m.sshInput("\uFEFF"+strings.ToUpper(strings.TrimSpace(key))+"\r\n", "system unlock").must(t)
		m.awaitRestart(t)
		m.forgetHostKey(t)
		if got := m.awaitSSH(t); got != hostKey {
			t.Errorf("the host key is %s, want %s", got, hostKey)
		}
	})
	s.step("reset makes a new encrypted partition", func(t *testing.T) { m.reset(t, "vault", "/dev/vda7") })
	s.step("damaged data lets no seed's key in", func(t *testing.T) {
		m.cutPower()
		poke(t, m.path("disk"), offset(t, m.path("disk"), dataPartition)+16<<20, make([]byte, 1<<20))
		m.powerOn(t, hardware...)
		m.expect(t, "State +Stopped by a problem")
		m.expect(t, "Problem .*is damaged")
		if r := m.ssh("system status"); r.code != 255 {
			t.Errorf("got %+v, want no connection", r)
		}
	})
	s.step("without Secure Boot the TPM withholds the key", func(t *testing.T) {
		m.cutPower()
		m.forgetFirmware(t)
		run("", "mdeltree", "-i", m.path("disk")+"@@1M", "::/loader/keys/auto").must(t)
		m.forgetHostKey(t)
		m.powerOn(t, hardware...)
		m.expect(t, "Problem .*is locked: the TPM withholds its key")
		m.awaitSSH(t)
		m.sshInput(key, "system unlock").mustFail(t, "Secure Boot is off")
	})
}

// This one sends the built image itself, through ssh, to a machine that has moved on from it.
func TestUpdateToTheBuiltImage(t *testing.T) {
	t.Parallel()
	m := plainMachine(t, 12, "")
	built := m.pack(t, imageFile, imageWork+"/programs/usr/lib/berth/release.json", "key", "built")
	m.ssh("system update "+m.serve(t, built)).mustFail(t, "already runs it")
	m.update(t, m.build(t, release{version: "next"}), "")
	m.expect(t, "Update +The update to next was kept")
	data, err := os.ReadFile(built)
	rig.Check(t, err)
	m.sshInput(string(data), "system update -").must(t)
	m.awaitRestart(t)
	if version := m.expect(t, "Update +The update to (.*) was kept"); version == "next" {
		t.Error("the machine still runs the first update")
	}
}
