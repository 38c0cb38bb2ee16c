//go:build linux

package rig

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/netns"
)

// Host is a machine as far as the network goes, with a state directory of its own.
type Host struct {
	*netns.Namespace
	T testing.TB
	// State is long and has spaces in it, as a user's may.
	State string
	// Env is added to the environment of every command.
	Env []string
	// Spares leaves their number to the configuration. Most tests have no use for an apiserver more.
	Spares bool
	// Remote is the admin kubeconfig of a daemon elsewhere, which Berth then uses.
	Remote string

	dir string
	// berth is the binary that Serve and Berth run.
	berth string
}

// NewHost returns a host with nothing but a loopback interface.
func NewHost(t testing.TB) *Host {
	t.Helper()
	ns, err := netns.New()
	Check(t, err)
	t.Cleanup(ns.Close)
	dir := t.TempDir()
	h := &Host{Namespace: ns, T: t, dir: dir, berth: Binary(), State: filepath.Join(dir, "Berth's state", strings.Repeat("long path ", 12)+"end")}
	t.Cleanup(h.checkRaces)
	return h
}

// cacheDir returns where the Makefile puts what it fetches and builds for the tests.
func cacheDir() string { return cmp.Or(os.Getenv("BERTH_CACHE_DIR"), "/var/cache/berth") }

// Program returns the path of a program of the default Kubernetes version.
func Program(name string) string { return ProgramOf(config.Default().Kubernetes.Version, name) }

// ProgramOf returns the path of a program of a version that the Makefile has fetched.
func ProgramOf(version, name string) string {
	return filepath.Join(cacheDir(), "kubernetes", version, name)
}

// StockProgram returns the path of etcd, or of upstream's own build of a member of the default version. tests/bench/peers links them.
func StockProgram(name string) string {
	return filepath.Join(cacheDir(), "stock", config.Default().Kubernetes.Version, name)
}

// File writes a new file and returns its path.
func (h *Host) File(content string) string {
	h.T.Helper()
	file, err := os.CreateTemp(h.dir, "file")
	Check(h.T, err)
	defer file.Close()
	_, err = file.WriteString(content)
	Check(h.T, err)
	return file.Name()
}

// Command returns a command with the host's environment, for Start or Run.
func (h *Host) Command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Env = append([]string{
		"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "HOME=" + h.dir, "BERTH_STATE_DIR=" + h.State, "BERTH_CACHE_DIR=" + os.Getenv("BERTH_CACHE_DIR"), h.raceVariable(),
	}, h.Env...)
	return cmd
}

// Start starts a command on the host.
func (h *Host) Start(cmd *exec.Cmd) {
	h.T.Helper()
	Check(h.T, h.Do(cmd.Start))
}

// Result is how a command ended.
type Result struct {
	Stdout, Stderr string
	Code           int
}

// Run runs a command on the host, and ends it if it outlasts the tests' patience.
func (h *Host) Run(cmd *exec.Cmd) Result {
	h.T.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	h.Start(cmd)
	patience, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	defer context.AfterFunc(patience, func() { _ = cmd.Process.Kill() })()
	_ = cmd.Wait() // the exit code says it
	return Result{Stdout: stdout.String(), Stderr: stderr.String(), Code: cmd.ProcessState.ExitCode()}
}

// Output runs a command that must succeed, and returns its standard output.
func (h *Host) Output(cmd *exec.Cmd) string {
	h.T.Helper()
	result := h.Run(cmd)
	if result.Code != 0 {
		h.T.Fatalf("%v: exit %d: %s%s", cmd.Args, result.Code, result.Stdout, result.Stderr)
	}
	return result.Stdout
}

// Fails runs a command that must fail, with every one of the words on its standard error.
func (h *Host) Fails(cmd *exec.Cmd, words ...string) Result {
	h.T.Helper()
	result := h.Run(cmd)
	if result.Code <= 0 {
		h.T.Errorf("%v: exit %d, want a failure: %s%s", cmd.Args, result.Code, result.Stdout, result.Stderr)
	}
	for _, word := range words {
		if !strings.Contains(result.Stderr, word) {
			h.T.Errorf("%v says %q, want %q in it", cmd.Args, result.Stderr, word)
		}
	}
	return result
}

// Berth runs a command of Berth's that must succeed.
func (h *Host) Berth(args ...string) string {
	h.T.Helper()
	if h.Remote != "" {
		args = append([]string{"--kubeconfig", h.Remote}, args...)
	}
	return h.Output(h.Command(h.berth, args...))
}

// BerthFails runs a command of Berth's that must fail with the words.
func (h *Host) BerthFails(commandLine string, words ...string) {
	h.T.Helper()
	h.Fails(h.Command(h.berth, strings.Fields(commandLine)...), words...)
}

// Dial opens a connection from the host.
func (h *Host) Dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = h.Do(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Get asks for a URL at an address, trusting one authority, as a peer on the host does.
func (h *Host) Get(address, authority, url string) (status int, body string, err error) {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(authority))
	client := http.Client{Timeout: Patience, Transport: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true,
		DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) { return h.Dial(ctx, network, address) },
	}}
	response, err := client.Get(url)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return response.StatusCode, string(text), err
}

// Listen listens on the host until the test ends.
func (h *Host) Listen(address string) (listener net.Listener) {
	h.T.Helper()
	Check(h.T, h.Do(func() (err error) {
		listener, err = net.Listen("tcp", address)
		return err
	}))
	h.T.Cleanup(func() { listener.Close() })
	return listener
}

// Cable joins two hosts by a link of the given name, with an address such as 192.168.7.1/24 at each end.
func (h *Host) Cable(name, address string, peer *Host, peerAddress string) {
	h.T.Helper()
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.PeerNamespace = name, name, netlink.NsFd(peer.FD())
	Check(h.T, h.Do(func() error { return netlink.LinkAdd(veth) }))
	h.AddAddress(name, address)
	peer.AddAddress(name, peerAddress)
}

// AddAddress gives a link an address, and raises it.
func (h *Host) AddAddress(name, address string) {
	h.T.Helper()
	Check(h.T, h.Do(func() error {
		link, errLink := netlink.LinkByName(name)
		parsed, errAddress := netlink.ParseAddr(address)
		if err := cmp.Or(errLink, errAddress); err != nil {
			return err
		}
		return cmp.Or(netlink.AddrAdd(link, parsed), netlink.LinkSetUp(link))
	}))
}

// RouteVia makes another test host this one's default gateway.
func (h *Host) RouteVia(gateway string) {
	h.T.Helper()
	Check(h.T, h.Do(func() error { return netlink.RouteAdd(&netlink.Route{Gw: netip.MustParseAddr(gateway).AsSlice()}) }))
}

// BaoProgram returns OpenBao's program, or Vault's, which has the same API.
func BaoProgram(t testing.TB) string {
	for _, name := range []string{"bao", "vault"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	t.Fatal("neither bao nor vault is on the PATH: `make test` installs one")
	return ""
}
