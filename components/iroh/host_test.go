//go:build linux && !unit

package iroh

import (
	"bufio"
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/internal/netnstest"
	"github.com/berth/berth/netns"
)

// The tests' namespace plays the host, so they take turns.
func TestMain(m *testing.M) { netnstest.Main(m) }

// The world is the host's router. It also has a public address, and a private one that the operator has opened to clusters.
const hostIP, publicIP, privateIP = "198.51.100.1", "203.0.113.7", "192.168.7.7"

const patience = time.Minute

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type world struct {
	*netns.Namespace
	t       *testing.T
	host    *Host
	program string
}

func newWorld(t *testing.T, hostAddress string) *world {
	program, err := programs.Cache(cmp.Or(os.Getenv("BERTH_CACHE_DIR"), "/var/cache/berth")).FindDumbpipe("")
	must(t, err)
	ns, err := netns.New()
	must(t, err)
	t.Cleanup(ns.Close)
	router := netip.MustParseAddr(hostAddress).Next()
	must(t, exec.Command("sh", "-ec", fmt.Sprintf("ip link add uplink type veth peer name lan netns /proc/$PPID/fd/%d; ip addr add %s/24 dev uplink; "+
		"ip link set uplink up; ip route add default via %s", ns.FD(), hostAddress, router)).Run())
	t.Cleanup(func() { must(t, netns.RemoveLink("uplink")) })
	must(t, ns.Do(exec.Command("sh", "-ec", fmt.Sprintf("ip link set lan up; for a in %s %s %s; do ip addr add $a dev lan; done; ip route add default dev lan src %[1]s",
		publicIP, privateIP, router)).Run))

	appliance, log := strings.ToLower(rand.Text()[:8]), slog.New(slog.DiscardHandler)
	fabric, err := netns.OpenFabric(appliance, netip.MustParsePrefix("10.100.0.0/24"), []netip.Prefix{netip.MustParsePrefix(privateIP + "/32")}, log)
	must(t, err)
	root, err := process.RootGroup()
	must(t, err)
	host, err := Open(Options{
		Program: func(context.Context) (string, error) { return program, nil }, Fabric: fabric, Group: root.Child("berth-test-" + appliance),
		DialUser: 0x6f000001, ListenUser: 0x6f000002, Ports: netns.Ports{First: 20000, Count: 100}, Log: log,
	})
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(host.Close(), fabric.Close())) })
	return &world{ns, t, host, program}
}

func (w *world) listenTCP(address string) (listener net.Listener) {
	must(w.t, w.Do(func() (err error) {
		listener, err = net.Listen("tcp4", address)
		return err
	}))
	w.t.Cleanup(func() { listener.Close() })
	return listener
}

func (w *world) start(command *exec.Cmd) {
	command.Env = []string{"RUST_LOG=off"}
	must(w.t, w.Do(command.Start))
	w.t.Cleanup(func() { _, _ = command.Process.Kill(), command.Wait() })
}

// peer runs n0's own listener in the world, and returns the ticket that it prints.
func (w *world) peer(to net.Listener) Ticket {
	command := exec.Command(w.program, "listen-tcp", "--host", to.Addr().String())
	output, err := command.StderrPipe()
	must(w.t, err)
	w.start(command)
	for lines := bufio.NewScanner(output); lines.Scan(); {
		if text, ok := strings.CutPrefix(lines.Text(), ticketLine); ok {
			ticket, err := ParseTicket(text)
			if err != nil || ticket.String() != text {
				w.t.Fatalf("dumbpipe's ticket %s reads back as %s, %v", text, ticket, err)
			}
			return ticket
		}
	}
	w.t.Fatal("dumbpipe printed no ticket")
	return Ticket{}
}

func (w *world) get(ticket Ticket, wait time.Duration) (string, error) {
	response, err := (&http.Client{Transport: w.host, Timeout: wait}).Get(ticket.Origin() + "/path")
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return string(body), err
}

func (w *world) await(what string, done func() bool) {
	w.t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			w.t.Fatal("still waiting for " + what)
		}
	}
}

func (w *world) processes() []int {
	pids, err := w.host.options.Group.Processes()
	must(w.t, err)
	return pids
}

func TestCallsReachPublicPeersAlone(t *testing.T) {
	w := newWorld(t, hostIP)
	local := w.listenTCP("127.0.0.1:0")
	var connections atomic.Int32
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Host, r.URL.Path) }),
		ConnContext: func(ctx context.Context, _ net.Conn) context.Context {
			connections.Add(1)
			return ctx
		},
	}
	go server.Serve(local) //nolint:errcheck // it returns only when its listener is closed
	ticket := w.peer(local)
	for range 3 {
		if got, err := w.get(ticket, patience); got != ticket.String()+"/path" {
			t.Fatalf("got %q, %v", got, err)
		}
	}
	if got := connections.Load(); got != 1 {
		t.Errorf("three calls took %d connections, want 1", got)
	}
	w.host.transport.CloseIdleConnections()
	w.await("the idle dumbpipe to end", func() bool { return len(w.processes()) == 0 })

	private := Ticket{Key: ticket.Key, Addrs: slices.DeleteFunc(slices.Clone(ticket.Addrs), func(a netip.AddrPort) bool { return a.Addr().String() != privateIP })}
	if _, err := w.get(private, 2*time.Second); len(private.Addrs) != 1 || err == nil {
		t.Errorf("the peer was reached at %v", private.Addrs)
	}
	if _, err := w.get(Ticket{Key: ticket.Key, Relays: []string{"http://" + privateIP}}, patience); !errors.Is(err, ErrNotPublic) {
		t.Errorf("a private relay gives %v", err)
	}
	// A peer can name more addresses once it is connected, so the fence must hold without the ticket's filter.
	for address, want := range map[string]bool{publicIP + ":80": true, privateIP + ":80": false} {
		w.listenTCP(address)
		err := w.host.network.Do(func() error {
			conn, err := net.DialTimeout("tcp4", address, 3*time.Second)
			if err == nil {
				conn.Close()
			}
			return err
		})
		if (err == nil) != want {
			t.Errorf("from dumbpipe's namespace, %s gives %v", address, err)
		}
	}

	const away = "http://" + publicIP + ":81/"
	if _, err := w.get(Ticket{Key: ticket.Key, Relays: []string{away}}, time.Second); err == nil || !strings.Contains(err.Error(), away) {
		t.Errorf("a relay that is away gives %v", err)
	}
	w.await("the dumbpipes of failed calls to end", func() bool { return len(w.processes()) == 0 })
}

func TestSessions(t *testing.T) {
	w := newWorld(t, hostIP)
	local := w.listenTCP("127.0.0.1:0")
	go func() {
		for conn, err := local.Accept(); err == nil; conn, err = local.Accept() {
			_, _ = io.Copy(conn, io.MultiReader(strings.NewReader("banner "), conn))
			conn.Close()
		}
	}()
	ticket := w.peer(local)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	conn, err := w.host.DialSession(ctx, ticket)
	cancel()
	must(t, err)
	sent := strings.Repeat("x", 1<<20)
	go io.WriteString(conn, sent) //nolint:errcheck // the read would fail
	got := make([]byte, len("banner ")+len(sent))
	if _, err := io.ReadFull(conn, got); err != nil || string(got) != "banner "+sent {
		t.Errorf("got %.20q, %v", got, err)
	}
	must(t, conn.CloseWrite())
	_, _ = io.Copy(io.Discard, conn)
	must(t, conn.Close())
	for range maxPeerSessions {
		w.await("the session's place to be free", func() bool {
			_, err := w.host.admitSession(ticket.Key)
			return err == nil
		})
	}
	if _, err := w.host.admitSession(Key{1}); err != nil {
		t.Errorf("one peer's sessions keep another's out: %v", err)
	}
	if _, err := w.host.DialSession(t.Context(), ticket); err == nil || !strings.Contains(err.Error(), "end one first") {
		t.Errorf("a session past the limit gives %v", err)
	}
}

func TestListenerWithoutARelay(t *testing.T) {
	w := newWorld(t, hostIP)
	_, key, _ := ed25519.GenerateKey(nil)
	listener, err := w.host.Listen(t.Context(), key)
	must(t, err)
	go http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "here") })) //nolint:errcheck // as above
	if len(listener.Ticket.Addrs) != 1 || listener.Ticket.Addrs[0].Addr().String() != hostIP {
		t.Fatalf("the ticket has %v, want the host's public address", listener.Ticket.Addrs)
	}
	fromWorld := func() bool {
		command := exec.Command(w.program, "connect", listener.Ticket.String())
		command.Stdin = strings.NewReader("GET / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
		var answer strings.Builder
		command.Stdout = &answer
		w.start(command)
		_ = command.Wait() // either side may close first
		return strings.HasSuffix(answer.String(), "here")
	}
	w.await("an answer to n0's own dialler", fromWorld)
	pid := w.processes()[0]
	if line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); strings.Contains(string(line), fmt.Sprintf("%x", key.Seed())) {
		t.Errorf("the key is on the command line %q", line)
	}
	must(t, unix.Kill(pid, unix.SIGKILL))
	w.await("an answer to the host itself, after dumbpipe was killed", func() bool {
		got, _ := w.get(listener.Ticket, 3*time.Second)
		return got == "here"
	})
	must(t, listener.Close())
	w.host.transport.CloseIdleConnections()
	w.await("every dumbpipe to end", func() bool { return len(w.processes()) == 0 })
}

func TestListenerThatNobodyCouldReachIsRefused(t *testing.T) {
	w := newWorld(t, "192.168.1.2")
	_, key, _ := ed25519.GenerateKey(nil)
	if _, err := w.host.Listen(t.Context(), key); !errors.Is(err, ErrNoRelay) || len(w.processes()) != 0 {
		t.Errorf("got %v, and %d processes", err, len(w.processes()))
	}
}
