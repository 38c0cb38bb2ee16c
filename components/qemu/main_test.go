//go:build linux

package qemu

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/netns"
)

const (
	roleVariable = "BERTH_QEMU_TEST_ROLE"
	// firstUser is below every appliance's block.
	firstUser = 0x6f000000
	patience  = 10 * time.Minute
)

// TestMain moves the tests into a network namespace with no way out, and keeps their mounts from the host.
func TestMain(m *testing.M) {
	var err error
	switch os.Getenv(roleVariable) {
	case "tests":
		if err = netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}); err == nil {
			os.Exit(m.Run())
		}
	case "crash":
		err = startAndCrash()
	default:
		tests := again("tests", os.Args[1:]...)
		tests.Stdout, tests.SysProcAttr = os.Stdout, &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Unshareflags: syscall.CLONE_NEWNS}
		err = tests.Run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func again(role string, args ...string) *exec.Cmd {
	self, _ := os.Executable()
	command := exec.Command(self, args...)
	command.Env, command.Stderr = append(os.Environ(), roleVariable+"="+role), os.Stderr
	return command
}

// A site is what lasts from one daemon to the next.
type site struct {
	Appliance, Dir, Cache string
	Settings              Settings
	Range                 netip.Prefix
	// Specs and CrashAt are for startAndCrash.
	Specs   []Spec
	CrashAt moment
}

// A moment is when a daemon crashes. The default is after it has started the guests.
type moment string

const (
	afterPause        moment = "after a pause"
	afterSave         moment = "after a save"
	afterFormat1Start moment = "after a start as in format 1"
)

func newSite(t testing.TB) *site {
	s := &site{Appliance: strings.ToLower(rand.Text()[:8]), Dir: t.TempDir(), Cache: t.TempDir(), Settings: Settings{Accelerator: TCG}}
	s.Range = netip.MustParsePrefix("10.100.0.0/23")
	t.Cleanup(func() { must(t, s.group().Remove()) })
	return s
}

func (s *site) group() *process.Group {
	root, err := process.RootGroup()
	if err != nil {
		panic(err)
	}
	return root.Child("berth-test-" + s.Appliance)
}

func (s *site) options() (Options, error) {
	log, subnets := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})), s.Range
	fabric, errFabric := netns.OpenFabric(s.Appliance, subnets, nil, log)
	self, errSelf := os.Executable()
	return Options{
		Dir: filepath.Join(s.Dir, "guests"), Cache: programs.Cache(s.Cache), Group: s.group(), Fabric: fabric, Range: subnets,
		FirstUser: firstUser, Program: self, Changed: func(string) {}, Log: log,
		Handler: func(id string) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprintf(w, "%s for %s", id, r.FormValue("audience")) })
		},
	}, errors.Join(errFabric, errSelf)
}

// A daemon is a Host, with a channel that its changes wake.
type daemon struct {
	*Host
	changed chan struct{}
}

func (s *site) open(t testing.TB) daemon {
	options, err := s.options()
	must(t, err)
	d := daemon{changed: make(chan struct{}, 1)}
	options.Changed = func(string) {
		select {
		case d.changed <- struct{}{}:
		default:
		}
	}
	d.Host, err = Open(options)
	must(t, err)
	t.Cleanup(func() {
		d.stopTime = 0
		must(t, errors.Join(d.Close(), options.Fabric.Close()))
	})
	return d
}

func (s *site) configured(t testing.TB) daemon {
	d := s.open(t)
	_, err := d.Configure(t.Context(), s.Settings)
	must(t, err)
	return d
}

// await returns a guest's status once it is as wanted. It looks again only when told of a change.
func (d daemon) await(t testing.TB, id string, wanted func(Status) bool) Status {
	t.Helper()
	for deadline := time.After(patience); ; {
		status, _ := d.Get(id)
		if wanted(status) {
			return status
		}
		if status.End != nil {
			t.Fatalf("guest %s ended: %+v\n%s", id, status.End, d.console(id))
		}
		select {
		case <-d.changed:
		case <-deadline:
			t.Fatalf("guest %s stays at %+v\n%s", id, status, d.console(id))
		}
	}
}

func ended(s Status) bool { return s.End != nil }

func stopped(s Status) bool { return s.State == Stopped && s.End == nil }

// hasDisk waits for a clean-up that is under way.
func (d daemon) hasDisk(id string) bool {
	g := d.find(id)
	g.changing.Lock()
	defer g.changing.Unlock()
	_, err := os.Stat(g.file(diskFile))
	return err == nil
}

func (d daemon) console(id string) string {
	text, _ := os.ReadFile(d.ConsoleFile(id))
	return string(text)
}

// crash has another process start the guests, and end without any clean-up.
func (s *site) crash(t testing.TB, specs ...Spec) {
	s.Specs = specs
	text, err := json.Marshal(s)
	must(t, err)
	child := again("crash")
	child.Stdin = strings.NewReader(string(text))
	must(t, child.Run())
}

func startAndCrash() error {
	var s site
	if err := json.NewDecoder(os.Stdin).Decode(&s); err != nil {
		return err
	}
	options, err := s.options()
	if err != nil {
		return err
	}
	h, err := Open(options)
	if err != nil {
		return err
	}
	ctx := context.Background()
	if _, err = h.Configure(ctx, s.Settings); s.CrashAt == afterFormat1Start {
		return errors.Join(err, startAsFormat1(h, s.Specs[0]))
	}
	for _, spec := range s.Specs {
		err = errors.Join(err, h.Start(ctx, spec))
	}
	if err != nil || s.CrashAt == "" {
		return err
	}
	g := h.find(s.Specs[0].ID)
	if s.CrashAt == afterPause {
		return g.vm.pause()
	}
	return g.memory().save(ctx, g.vm, g.snapshot())
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}
