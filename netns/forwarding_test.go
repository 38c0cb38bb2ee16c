//go:build linux

package netns

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/nftables"
)

const (
	officeAddress = "192.168.7.2"
	labAddress    = "192.168.8.2"
	// worldAddress is on the internet, behind the office's network.
	worldAddress = "203.0.113.9"
	snapshot     = "grep . /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv4/conf/*/forwarding; ip rule"
)

// twoNetworks puts the host on both, without routing between them.
func twoNetworks(t *testing.T) (office, lab place) {
	office, lab = neighbour(t, "office", "192.168.7"), neighbour(t, "lab", "192.168.8")
	office.sh(t, "ip addr add "+worldAddress+"/32 dev lo")
	sh(t, "echo 0 >/proc/sys/net/ipv4/ip_forward; ip route add default via "+officeAddress)
	return office, lab
}

func flushRuleset(t *testing.T) {
	conn := new(nftables.Conn)
	conn.FlushRuleset()
	must(t, conn.Flush())
}

func TestHostForwardsOnlyForBerth(t *testing.T) {
	office, lab := twoNetworks(t)
	before := sh(t, snapshot)
	apart := func() {
		t.Helper()
		lab.misses(t, office, officeAddress)
		lab.misses(t, office, worldAddress)
		office.misses(t, lab, labAddress)
		lab.reaches(t, onHost, "192.168.8.1")
	}
	f, tenant := open(t, "aaaaaaaa", "10.100.0.0/16")
	place(tenant.Do).reaches(t, office, worldAddress)
	apart()

	t.Log("a flush of either half of the guard opens nothing, and is repaired")
	flushRuleset(t)
	apart()
	office.sh(t, "ip addr add 10.100.9.9/32 dev lo")
	lab.misses(t, office, "10.100.9.9")
	must(t, f.Allow(nil))
	must(t, f.forwarding.Refresh())
	sh(t, "ip rule flush; ip rule add priority 32766 table main; ip rule add priority 32767 table default")
	apart()
	must(t, f.forwarding.Refresh())

	t.Log("a link that comes later is guarded too")
	late := neighbour(t, "late", "192.168.9")
	must(t, f.forwarding.Refresh())
	late.misses(t, lab, labAddress)
	must(t, RemoveLink("late"))

	t.Log("a daemon that follows a crash still knows that the host did not forward")
	f, tenant = open(t, "aaaaaaaa", "10.100.0.0/16")
	apart()

	t.Log("the end of one appliance leaves the other its way out")
	other, othersTenant := open(t, "bbbbbbbb", "10.101.0.0/16")
	place(tenant.Do).reaches(t, office, worldAddress)
	stop(t, f, tenant)
	place(othersTenant.Do).reaches(t, office, worldAddress)
	apart()

	stop(t, other, othersTenant)
	apart()
	tables, err := new(nftables.Conn).ListTables()
	must(t, err)
	if after := sh(t, snapshot); after != before || len(tables) > 0 {
		t.Errorf("the host is left with %d tables and\n%s\nand had\n%s", len(tables), after, before)
	}
}

func TestHostThatForwardsGoesOn(t *testing.T) {
	for name, script := range map[string]string{
		"everything": "echo 1 >/proc/sys/net/ipv4/ip_forward",
		"two links":  "for link in office lab; do echo 1 >/proc/sys/net/ipv4/conf/$link/forwarding; done",
	} {
		t.Run(name, func(t *testing.T) {
			office, lab := twoNetworks(t)
			sh(t, script)
			f, tenant := open(t, "aaaaaaaa", "10.100.0.0/16")
			lab.reaches(t, office, officeAddress)
			place(tenant.Do).reaches(t, office, worldAddress)
			stop(t, f, tenant)
			lab.reaches(t, office, officeAddress)
		})
	}
}

// An earlier release turned ip_forward on, which looks the same as an operator's wish until it is turned off.
func TestOperatorTurnsForwardingOff(t *testing.T) {
	office, lab := twoNetworks(t)
	sh(t, "echo 1 >/proc/sys/net/ipv4/ip_forward")
	f, tenant := open(t, "aaaaaaaa", "10.100.0.0/16")
	sh(t, "echo 0 >/proc/sys/net/ipv4/ip_forward")
	must(t, f.forwarding.Refresh())
	place(tenant.Do).reaches(t, office, worldAddress)
	lab.misses(t, office, officeAddress)
}

func TestDockerStartsLater(t *testing.T) {
	for _, program := range []string{"iptables-nft", "iptables-legacy"} {
		t.Run(program, func(t *testing.T) {
			path, err := exec.LookPath(program)
			must(t, err)
			dir := t.TempDir()
			must(t, os.Symlink(path, filepath.Join(dir, "iptables")))
			t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
			t.Cleanup(func() { sh(t, "iptables -P FORWARD ACCEPT; iptables -F; iptables -X"); flushRuleset(t) })
			office, lab := twoNetworks(t)
			container := neighbour(t, "docker0", "172.17.0")
			f, tenant := open(t, "aaaaaaaa", "10.100.0.0/16")

			sh(t, "iptables -P FORWARD DROP")
			if dropping, err := CheckFirewall(); err != nil || len(dropping) != 1 {
				t.Errorf("the chains that drop are %v: %v", dropping, err)
			}
			// This is what dockerd does on a machine that does not forward.
			sh(t, `echo 1 >/proc/sys/net/ipv4/ip_forward; iptables -N DOCKER-USER; iptables -A FORWARD -j DOCKER-USER
				iptables -A FORWARD -o docker0 -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT; iptables -A FORWARD -i docker0 -j ACCEPT`)
			dockers := sh(t, "iptables -S")
			for range 2 {
				must(t, f.forwarding.Refresh())
				must(t, f.docker.Refresh())
			}
			container.reaches(t, office, worldAddress)
			place(tenant.Do).reaches(t, office, worldAddress)
			lab.misses(t, office, officeAddress)
			if dropping, err := CheckFirewall(); err != nil || !slices.Equal(dropping, nil) {
				t.Errorf("with Docker, the chains that drop are %v: %v", dropping, err)
			}

			stop(t, f, tenant)
			container.reaches(t, office, worldAddress)
			if left := sh(t, "iptables -S"); left != dockers {
				t.Errorf("the rules are left as\n%s", left)
			}
		})
	}
}
