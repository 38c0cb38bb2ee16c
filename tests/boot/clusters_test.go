//go:build vm

package boot_test

import (
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/berth/berth/tests/internal/rig"
)

// identity is what no two machines may share, and what no machine may lose.
type identity struct{ hostKey, adminCA, clusterCA string }

// identify also returns a kubeconfig for the cluster.
func (m *machine) identify(t testing.TB, cluster string) (id identity, kubeconfig string) {
	id.hostKey = m.awaitSSH(t)
	kubeconfig = m.kubeconfig(t, cluster)
	id.clusterCA = authority(t, kubeconfig)
	admin := m.write(t, "admin.kubeconfig", m.ssh("kubeconfig").must(t))
	id.adminCA = authority(t, admin)
	rig.Contains(t, m.kubectl(t, admin, "get", "clusters"), cluster)
	return id, kubeconfig
}

func TestTwoMachines(t *testing.T) {
	t.Parallel()
	var first, second identity
	t.Run("first", func(t *testing.T) {
		t.Parallel()
		first = firstMachine(t)
	})
	t.Run("second", func(t *testing.T) {
		t.Parallel()
		second = secondMachine(t)
	})
	t.Cleanup(func() {
		if !t.Failed() && (first.hostKey == second.hostKey || first.adminCA == second.adminCA || first.clusterCA == second.clusterCA) {
			t.Errorf("two machines from one image share a key:\n%+v\n%+v", first, second)
		}
	})
}

const twoClusters = `ntp:
  enabled: false
berth:
  clusters:
    - name: demo
    - name: staging
      sleepAfter: 10m
`

// slowStart gives a cluster the time that it needs on an emulated processor. It continues "berth:".
const slowStart = "  limits: {startTime: 30m}\n"

func TestOneBoot(t *testing.T) {
	m := newMachine(t, 13)
	firstBoot(t, m)
	story{t}.step("the power button", m.pressPowerButton)
}

func (m *machine) pressPowerButton(t *testing.T) {
	m.monitor(t, "system_powerdown")
	m.expect(t, "Turning off: the power button")
	m.awaitOff(t)
}

// firstBoot leaves a new machine running with the cluster demo, and returns a kubeconfig for that.
func firstBoot(t *testing.T, m *machine) (hardware []string, id identity, demo string) {
	s := story{t}
	m.serveDHCP(t)
	m.flash(t, "disk")
	m.cidata(t, "seed", m.userData(t, "rack-7", twoClusters+slowStart))
	hardware = []string{m.drive("disk", "virtio-blk-pci"), m.drive("seed", "ide-cd"), "-device i6300esb -action watchdog=poweroff"}

	s.step("the seeded cluster takes writes", func(t *testing.T) {
		m.powerOn(t, hardware...)
		m.awaitSSH(t)
		m.expect(t, "Cluster +staging")
		if path := os.Getenv("BERTH_SCREENSHOT"); path != "" {
			m.expect(t, "Cluster +demo +Ready")
			m.expect(t, "Cluster +staging +Ready")
			time.Sleep(2 * time.Second)
			m.monitor(t, "screendump "+path+" -f png")
		}
		// A second control plane on the one emulated processor would double the time of every step.
		m.ssh("cluster stop staging").must(t)
		id, demo = m.identify(t, "demo")
		kubectl(demo, "create", "configmap", "first", "--from-literal", "word=hello").must(t)
		rig.Contains(t, m.kubectl(t, demo, "get", "configmap", "first", "-o", "jsonpath={.data.word}"), "hello")
	})
	t.Run("mDNS", m.answersToItsName)
	t.Run("SSH", m.runsOnlyBerth)
	t.Run("support bundle", m.bundlesNoSecret)

	s.step("the daemon is killed", func(t *testing.T) {
		members := func() string {
			return m.kubectl(t, m.path("admin.kubeconfig"), "get", "cluster", "demo", "-o", "jsonpath={.status.members[*].pid}")
		}
		before := members()
		m.read = len(m.console())
		m.ssh("system restart-daemon --kill").must(t)
		m.ssh("system status").must(t)
		m.eventually(t, 2*time.Second, func() error { return m.ssh("status --wait").err() })
		m.kubectl(t, demo, "label", "--overwrite", "configmap", "first", "after=kill")
		if after := members(); before == "" || after != before {
			t.Errorf("the cluster's processes were %q and are %q, want the same", before, after)
		}
		rig.Contains(t, m.bundle(t)["logs/init.log"], "it ended on a signal: killed")
	})
	return hardware, id, demo
}

func firstMachine(t *testing.T) identity {
	m, s := newMachine(t, 1), story{t}
	hardware, id, demo := firstBoot(t, m)
	s.step("power is cut during writes", func(t *testing.T) {
		acknowledged := m.writeUntilCut(t, demo)
		m.powerOn(t, hardware...)
		if again, _ := m.identify(t, "demo"); again != id {
			t.Errorf("the machine was %+v and is %+v", id, again)
		}
		// The credential is the one from before the cut.
		rig.Contains(t, m.kubectl(t, demo, "get", "configmaps", "-o", "name"), acknowledged...)
	})
	s.step("the power button", func(t *testing.T) {
		// The last step looks for this schedule.
		m.sshInput(m.userData(t, "rack-7", twoClusters+slowStart+"  backups: [{name: applied, every: 24h, clusters: [none], directory: /var/lib/berth/backups}]\n"), "config apply -").must(t)
		m.pressPowerButton(t)
	})
	s.step("a changed seed, which PID 1 must render, deletes no cluster and no applied setting", func(t *testing.T) {
		m.cidata(t, "seed", "## template: jinja\n"+m.userData(t, "rack-{{ 4 + 4 }}", "ntp: {enabled: false}\nberth:\n"+slowStart))
		m.powerOn(t, hardware...)
		m.awaitSSH(t)
		m.expect(t, "Machine +rack-8")
		m.awaitDaemon(t)
		rig.Contains(t, m.ssh("cluster list").must(t), "demo", "staging")
		// The boot after the cut had to replay the journal, and this one did not.
		files := m.bundle(t)
		rig.Contains(t, files["logs/init.log"], `"the program stopped" program="berth serve" code=0`)
		if n := strings.Count(files["logs/init.log"], "recovering journal"); n != 1 {
			t.Errorf("%d boots found the data partition unclean, want 1", n)
		}
		rig.Contains(t, files["config.json"], `"applied"`)
		if strings.Contains(files["config.json"], "staging") {
			t.Error("the daemon still has the old seed's configuration")
		}
	})
	return id
}

// writeUntilCut cuts the power while several kubectl write, and returns the objects that they were told exist.
func (m *machine) writeUntilCut(t *testing.T, kubeconfig string) (acknowledged []string) {
	const writers, enough = 3, 30
	results := make(chan result)
	for writer := range writers {
		go func() {
			for i := 0; ; i++ {
				r := kubectl(kubeconfig, "create", "configmap", fmt.Sprintf("w%d-%d", writer, i), "-o", "name", "--request-timeout", "30s")
				if results <- r; r.code != 0 {
					return
				}
			}
		}()
	}
	for ended := 0; ended < writers; {
		if r := <-results; r.code != 0 {
			ended++
		} else if acknowledged = append(acknowledged, r.stdout); len(acknowledged) == enough {
			m.cutPower()
		}
	}
	if len(acknowledged) < enough {
		t.Fatalf("only %d writes were acknowledged", len(acknowledged))
	}
	return acknowledged
}

func (m *machine) answersToItsName(t *testing.T) {
	conn, err := net.ListenPacket("udp4", m.address(1)+":0")
	rig.Check(t, err)
	defer conn.Close()
	question, err := new(dns.Msg).SetQuestion("rack-7.local.", dns.TypeA).Pack()
	rig.Check(t, err)
	var answer dns.Msg
	m.eventually(t, time.Second, func() error {
		buffer := make([]byte, 1500)
		_, err := conn.WriteTo(question, &net.UDPAddr{IP: net.IPv4(224, 0, 0, 251), Port: 5353})
		rig.Check(t, errors.Join(err, conn.SetReadDeadline(time.Now().Add(5*time.Second))))
		n, _, err := conn.ReadFrom(buffer)
		return errors.Join(err, answer.Unpack(buffer[:n]))
	})
	rig.Contains(t, answer.String(), m.address(10))
}

func (m *machine) runsOnlyBerth(t *testing.T) {
	rig.Contains(t, m.sshInput("#cloud-config\nhostname: piped\n", "config check /dev/stdin").must(t), `"piped"`)
	m.ssh("cluster get absent").mustFail(t, "absent")
	m.ssh("/bin/sh").mustFail(t, "there is no command")
	m.ssh("serve").mustFail(t, "runs the daemon itself")
	m.sshWith("", "-i", m.path("key"), m.login()).mustFail(t, "has no shell")
	m.sshWith("", "-i", m.path("key"), "root@"+m.address(10), "status").mustFail(t, "Permission denied")
	rig.Contains(t, m.sshWith("", "-tt", "-i", m.path("key"), m.login(), "system status").must(t), "rack-7")
}

func (m *machine) bundlesNoSecret(t *testing.T) {
	files := m.bundle(t)
	rig.Contains(t, files["hardware.txt"], "i6300ESB")
	rig.Contains(t, files["logs/init.log"], "the watchdog is armed")
	rig.Contains(t, files["clusters.json"], "staging")
	rig.Contains(t, files["disks.txt"], "/dev/dm-0 / erofs ro", "cgroup2")
	// The second is how a PEM block starts in base64, as in a kubeconfig.
	secret := regexp.MustCompile(`PRIVATE KEY|LS0tLS1CRUdJTi`)
	for name, text := range files {
		if strings.HasSuffix(name, ".error") && !strings.Contains(name, "staging") || secret.MatchString(text) {
			t.Errorf("the bundle has %s: %.300s", name, text)
		}
	}
	if zombie := regexp.MustCompile(`.*\) Z 1 .*`).FindString(files["processes.txt"]); zombie != "" {
		t.Errorf("PID 1 has not reaped %s", zombie)
	}
}

func secondMachine(t *testing.T) (id identity) {
	m, s := newMachine(t, 2), story{t}
	m.card = "e1000e"
	m.flash(t, "disk")
	network := fmt.Sprintf("version: 2\nethernets:\n  lan:\n    match: {macaddress: %q}\n    addresses: [%s/24]\n", m.mac(), m.address(10))
	run("", berth, "image", "seed", m.write(t, "user-data", m.userData(t, "rack-9", "ntp: {enabled: false}\nberth:\n  clusters: [{name: edge}]\n"+slowStart)),
		"--network-config", m.write(t, "network-config", network), "--image", m.path("disk")).must(t)
	hardware := []string{m.drive("disk", "nvme"), "-rtc base=1970-01-02T00:00:00 -cpu qemu64,+rdrand,+svm"}

	s.step("the first boot loses power three times", func(t *testing.T) {
		m.powerOn(t, hardware...)
		m.eventually(t, 5*time.Millisecond, func() error {
			if !hasPartition(t, m.path("disk"), "berth-data") {
				return errors.New("there is no data partition")
			}
			return nil
		})
		m.cutPower()

		m.powerOn(t, hardware...)
		m.expect(t, "State +Starting the daemon")
		time.Sleep(15 * time.Second) // about when the database is being made, though any moment must do
		m.cutPower()

		m.powerOn(t, hardware...)
		m.expect(t, "Cluster +edge +Initializing")
		m.cutPower()
	})
	s.step("the next finishes it", func(t *testing.T) {
		m.powerOn(t, hardware...)
		var edge string
		id, edge = m.identify(t, "edge")
		// kubectl would refuse a certificate that is dated by the machine's own clock.
		m.kubectl(t, edge, "get", "namespace", "default")
		kubectl(edge, "create", "configmap", "second").must(t)
		files := m.bundle(t)
		// OVMF hands 1970 on as 2070.
		rig.Contains(t, files["logs/kernel.log"], "70-01-02T")
		rig.Contains(t, files["hardware.txt"], "232 kvm")
		rig.Contains(t, files["status.txt"], "/dev/nvme0n1p7", "of 3.2 GiB")
	})
	s.step("system poweroff", func(t *testing.T) {
		m.ssh("system poweroff").must(t)
		m.awaitOff(t)
	})
	return id
}
