package hostnet

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/appliance/config/netconfig"
)

const patience = 90 * time.Second

// offsetClock is the real clock plus an offset, which is all that Adjust changes.
type offsetClock struct{ offset atomic.Int64 }

func (c *offsetClock) Now() time.Time { return time.Now().Add(time.Duration(c.offset.Load())) }

func (c *offsetClock) Adjust(by time.Duration, _ bool) error {
	c.offset.Add(int64(by))
	return nil
}

// A site is a Manager in the test's own namespace, whose cards lead to the namespace "lan" and nowhere else.
type site struct {
	*Manager
	t          *testing.T
	dir        string
	resolvConf string
	wall       *offsetClock
}

// newSite starts a machine whose clock says 1970.
func newSite(t *testing.T) *site {
	s := &site{t: t, dir: t.TempDir(), wall: &offsetClock{}}
	s.resolvConf = filepath.Join(s.dir, "resolv.conf")
	s.sh("ip netns add lan; ip -n lan link set lo up; ip link set lo down")
	s.wall.offset.Store(-time.Now().UnixNano())
	var err error
	s.Manager, err = start(Options{ResolvConf: s.resolvConf, BuildTime: built(), Log: slog.New(slog.NewTextHandler(t.Output(), nil))}, s.wall)
	configtest.Must(t, err)
	t.Cleanup(func() { configtest.Must(t, s.Close()) })
	return s
}

func built() time.Time { return time.Date(2024, 1, 1, 0, 0, 0, 0, time.UTC) }

func (s *site) sh(script string, args ...any) string {
	s.t.Helper()
	return configtest.Run(s.t, "sh", "-ec", fmt.Sprintf(script, args...))
}

// plug adds the card ethN, whose other end is lanN with 10.0.N.1 and fd00:N::1.
func (s *site) plug(n int) {
	s.sh(`ip link add eth%d address 02:00:00:00:00:0%[1]d type veth peer name lan%[1]d netns lan
		ip -n lan addr add 10.0.%[1]d.1/24 dev lan%[1]d; ip -n lan addr add fd00:%[1]d::1/64 dev lan%[1]d nodad
		ip -n lan link set lan%[1]d up`, n)
}

// peer runs a server on the LAN, and returns a function that stops it.
func (s *site) peer(args ...string) (stop func()) {
	ctx, cancel := context.WithCancel(s.t.Context())
	command := exec.CommandContext(ctx, "ip", append([]string{"netns", "exec", "lan"}, args...)...)
	log, err := os.OpenFile(filepath.Join(s.dir, args[0]+".log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	configtest.Must(s.t, err)
	defer log.Close()
	command.Stdout, command.Stderr = log, log
	_, err = exec.LookPath(args[0])
	configtest.Must(s.t, err)
	configtest.Must(s.t, command.Start())
	stop = func() { cancel(); _ = command.Wait() }
	s.t.Cleanup(func() {
		if stop(); s.t.Failed() {
			s.t.Logf("%s said:\n%s", args[0], configtest.Load(s.t, log.Name()))
		}
	})
	return stop
}

func (s *site) dnsmasq(options ...string) (stop func()) {
	return s.peer(append([]string{"dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping", "--leasefile-ro", "--dhcp-authoritative"}, options...)...)
}

// configure applies a network-config, with NTP off, and has problems shown at once.
func (s *site) configure(network string) {
	s.configureWith(network, config.NTP{Enabled: new(false)})
}

func (s *site) configureWith(network string, ntp config.NTP) {
	parsed, _, err := netconfig.Parse([]byte(network))
	configtest.Must(s.t, err)
	s.Configure(Settings{Hostname: "pier", Network: parsed, NTP: ntp})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.settled = time.Time{}
}

// await returns when what look gives has each of want, and none of those that start with "!".
func (s *site) await(look func() string, want ...string) {
	s.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(50 * time.Millisecond) {
		got, ok := look(), true
		for _, text := range want {
			text, absent := strings.CutPrefix(text, "!")
			ok = ok && strings.Contains(got, text) != absent
		}
		if ok {
			return
		}
		if time.Now().After(deadline) {
			s.t.Fatalf("want %q, got:\n%s\nThe status is %s", want, got, s.status())
		}
	}
}

func (s *site) status() string { return fmt.Sprintf("%+v", s.Status()) }

// kernel returns the links, addresses and routes as iproute2 sees them.
func (s *site) kernel() string { return s.sh("ip -d addr; ip -4 route; ip -6 route") }

func (s *site) file(name string) func() string {
	return func() string {
		text, _ := os.ReadFile(filepath.Join(s.dir, name)) // it may not be there yet
		return string(text)
	}
}
