package hostnet

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"path/filepath"
	"testing"
	"time"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/configtest"
)

// resolve asks Avahi as the C library does.
func resolve(family, name string) func() string {
	return func() string {
		conn, err := net.Dial("unix", "/run/avahi-daemon/socket")
		if err != nil {
			return err.Error()
		}
		defer conn.Close()
		fmt.Fprintf(conn, "RESOLVE-HOSTNAME-%s %s\n", family, name)
		answer, err := bufio.NewReader(conn).ReadString('\n')
		return fmt.Sprint(answer, err)
	}
}

// addAvahisAccount is for this mount namespace alone. Avahi insists on one.
func (s *site) addAvahisAccount() {
	s.sh("echo avahi:x:0:0::/:/bin/false > /run/passwd; echo avahi:x:0: > /run/group; mount --bind /run/passwd /etc/passwd; mount --bind /run/group /etc/group")
}

func TestAvahiFindsTheMachine(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	s := newSite(t)
	s.plug(1)
	s.configure("version: 2\nethernets:\n  eth1: {addresses: [10.0.1.5/24, 'fd00:1::5/64']}")
	s.await(s.status, "[10.0.1.5 fd00:1::5]")
	s.addAvahisAccount()
	// It starts after the announcements, so it has to ask; first over one family and then over the other.
	for _, off := range []string{"ipv6", "ipv4"} {
		settings := configtest.Save(t, "avahi.conf", "[server]\nenable-dbus=no\nuse-ipv4=yes\nuse-ipv6=yes\nuse-"+off+"=no\n[publish]\ndisable-publishing=yes\n[wide-area]\nenable-wide-area=no\n")
		stop := s.peer("avahi-daemon", "--no-drop-root", "--no-chroot", "--no-rlimits", "--file", settings)
		s.await(resolve("IPV4", "PIER.local"), " 10.0.1.5\n")
		s.await(resolve("IPV6", "pier.local"), " fd00:1::5\n")
		if off == "ipv4" {
			s.await(resolve("IPV4", "other.local"), "Timeout")
			s.configure("version: 2\nethernets:\n  eth1: {addresses: [10.0.1.6/24]}")
			s.await(resolve("IPV4", "pier.local"), " 10.0.1.6\n")
		}
		stop()
		s.sh("rm -r /run/avahi-daemon")
	}
}

func TestTwoMachinesDoNotShareAName(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	s := newSite(t)
	s.plug(1)
	s.addAvahisAccount()
	startRival := func() func() {
		s.sh("rm -rf /run/avahi-daemon; : >%s/avahi-daemon.log", s.dir)
		settings := configtest.Save(t, "avahi.conf", "[server]\nenable-dbus=no\nhost-name=pier\n[wide-area]\nenable-wide-area=no\n")
		return s.peer("avahi-daemon", "--no-drop-root", "--no-chroot", "--no-rlimits", "--file", settings)
	}
	s.Configure(Settings{Hostname: "other", NTP: config.NTP{Enabled: new(false)}})
	stop := startRival()
	s.await(s.file("avahi-daemon.log"), "Host name is pier.local")

	t.Log("the one that comes second is silent, and says so")
	s.configure("{version: 2, ethernets: {eth1: {addresses: [10.0.1.5/24]}}}")
	s.await(s.status, "NameTaken:true", "answers as pier.local on eth1, so this one does not")
	s.await(s.file("avahi-daemon.log"), "!conflict")

	t.Log("it takes the name once that is free, and then keeps it")
	stop()
	s.await(s.status, "NameTaken:false", "Problems:[]")
	startRival()
	s.await(s.file("avahi-daemon.log"), "Host name is pier-2.local")
	s.await(resolve("IPV4", "pier.local"), " 10.0.1.5\n")
}

func TestClockHasAFloorAndFollowsTheServerFromDHCP(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	s := newSite(t)
	near := func(want time.Time) {
		t.Helper()
		if got := s.wall.Now(); got.Sub(want).Abs() > 10*time.Minute {
			t.Errorf("the clock says %s, want %s", got, want)
		}
	}
	near(built())
	configtest.SaveIn(t, s.dir, "clock", `{"format": 1, "time": "2024-06-01T00:00:00Z"}`)
	configtest.Must(t, s.KeepClock(filepath.Join(s.dir, "clock")))
	near(time.Date(2024, 6, 1, 0, 0, 0, 0, time.UTC))

	s.plug(1)
	s.dnsmasq("--dhcp-range=10.0.1.50,10.0.1.50", "--dhcp-option=option:ntp-server,10.0.1.1")
	s.configureWith("", config.NTP{})
	s.await(s.status, "Problems:[No time server answers (10.0.1.1: it did not answer)")

	// With -x it leaves the real clock alone.
	s.peer("chronyd", "-d", "-x", "-u", "root", "local stratum 1", "allow", "cmdport 0", "bindcmdaddress /", "pidfile /run/chronyd.pid")
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	defer cancel()
	configtest.Must(t, s.WaitClock(ctx))
	near(time.Now())
	s.await(s.status, "TimeSource:10.0.1.1 Problems:[]")

	// Named servers outrank it, and the first that answers counts.
	s.configureWith("", config.NTP{Servers: []string{"10.0.1.1:9", "10.0.1.1:123"}})
	s.await(s.status, "TimeSource:10.0.1.1:123 Problems:[]")

	configtest.Must(t, s.Close())
	var saved struct{ Time time.Time }
	configtest.Must(t, json.Unmarshal([]byte(s.file("clock")()), &saved))
	near(saved.Time)
}
