//go:build linux

package rig

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/process"
)

// Daemon is a running `berth serve`.
type Daemon struct {
	*Host
	// Status is what it said when it was ready.
	Status api.Status

	cmd  *exec.Cmd
	log  string
	done chan struct{}
}

// Serve starts a daemon with a configuration, which may be empty, and waits until it is ready.
func (h *Host) Serve(config string, flags ...string) *Daemon {
	h.T.Helper()
	d := h.Launch(h.ServeCommand(config, flags...))
	d.AwaitReady()
	return d
}

// ServeCommand returns what Serve runs.
func (h *Host) ServeCommand(config string, flags ...string) *exec.Cmd {
	if !h.Spares {
		flags = append(flags, "--spares=0")
	}
	if config != "" {
		flags = append(flags, "--config", h.File(config))
	}
	return h.Command(h.berth, append([]string{"serve"}, flags...)...)
}

// Launch starts a daemon, and waits for nothing. It is stopped when the test ends.
func (h *Host) Launch(cmd *exec.Cmd) *Daemon {
	h.T.Helper()
	d := &Daemon{Host: h, cmd: cmd, log: h.File(""), done: make(chan struct{})}
	log, err := os.OpenFile(d.log, os.O_WRONLY|os.O_APPEND, 0)
	Check(h.T, err)
	defer log.Close()
	d.cmd.Stderr = log
	h.Start(d.cmd)
	go func() {
		defer close(d.done)
		_ = d.cmd.Wait() // Stop looks at the exit code
	}()
	h.T.Cleanup(func() {
		if d.Alive() {
			d.Stop()
		}
		if d.Status.Appliance != "" {
			Check(h.T, d.Group().Remove())
		}
		if reportsRace(d.Log()) {
			h.T.Error("the daemon's log reports a data race")
		}
		if h.T.Failed() {
			h.T.Logf("the daemon's log:\n%s", d.Log())
		}
	})
	return d
}

// For returns the daemon as a subtest uses it, so that several can share one. They must leave it running.
func (d *Daemon) For(t testing.TB) *Daemon {
	shared, host := *d, *d.Host
	shared.Host, host.T = &host, t
	return &shared
}

// AwaitReady waits until the daemon is ready, and reads its status again.
func (d *Daemon) AwaitReady() {
	d.T.Helper()
	d.Status = api.Status{}
	Check(d.T, json.Unmarshal([]byte(d.Berth("status", "--wait", "-o", "json")), &d.Status))
}

// Alive reports whether the process still runs.
func (d *Daemon) Alive() bool {
	select {
	case <-d.done:
		return false
	default:
		return true
	}
}

// Signal sends the daemon a signal.
func (d *Daemon) Signal(signal syscall.Signal) {
	d.T.Helper()
	Check(d.T, d.cmd.Process.Signal(signal))
}

// Reexecute sends SIGHUP, and waits until the daemon that follows is ready.
func (d *Daemon) Reexecute() {
	d.T.Helper()
	began := d.Status.StartedAt
	d.Signal(syscall.SIGHUP)
	Eventually(d.T, func() error {
		if d.AwaitReady(); d.Status.StartedAt.Equal(began) {
			return errors.New("it is still the old daemon")
		}
		return nil
	})
}

// Stop ends the daemon in good order.
func (d *Daemon) Stop() {
	d.T.Helper()
	d.Signal(syscall.SIGTERM)
	select {
	case <-d.done:
	case <-time.After(Patience):
		d.Signal(syscall.SIGQUIT) // its log then shows where it hangs
		<-d.done
	}
	if !d.cmd.ProcessState.Success() {
		d.T.Errorf("the daemon ended with %v", d.cmd.ProcessState)
	}
}

// Kill ends the daemon alone, with no warning.
func (d *Daemon) Kill() {
	d.T.Helper()
	d.Signal(syscall.SIGKILL)
	<-d.done
}

// Log returns what the daemon has logged.
func (d *Daemon) Log() string {
	text, _ := os.ReadFile(d.log) // the test made the file
	return string(text)
}

// Group returns the cgroup of all that the daemon starts.
func (d *Daemon) Group() *process.Group {
	d.T.Helper()
	root, err := process.RootGroup()
	Check(d.T, err)
	return root.Child("berth-" + d.Status.Appliance)
}

// Database connects to the embedded server as its superuser. The caller closes the connection.
func (d *Daemon) Database(name string) *pgx.Conn {
	d.T.Helper()
	password, err := os.ReadFile(filepath.Join(d.State, "postgres", "password"))
	Check(d.T, err)
	cfg, err := pgx.ParseConfig("user=postgres sslmode=disable host=/run/berth/" + d.Status.Appliance + "/postgres")
	Check(d.T, err)
	cfg.Database, cfg.Password = name, string(password)
	conn, err := pgx.ConnectConfig(context.Background(), cfg)
	Check(d.T, err)
	return conn
}

// Count returns the result of a query that gives one number.
func (d *Daemon) Count(database, query string, args ...any) (count int) {
	d.T.Helper()
	conn := d.Database(database)
	defer conn.Close(context.Background())
	Check(d.T, conn.QueryRow(context.Background(), query, args...).Scan(&count))
	return count
}

// LendPostgres returns the URL by which another appliance uses this one's server, with no more than the documented rights.
func (d *Daemon) LendPostgres(password string) string {
	d.T.Helper()
	conn := d.Database("postgres")
	defer conn.Close(context.Background())
	_, err := conn.Exec(context.Background(), `CREATE ROLE hired LOGIN CREATEDB CREATEROLE PASSWORD $$`+password+`$$; GRANT CONNECT ON DATABASE postgres TO hired`)
	Check(d.T, err)
	return "postgres://hired:" + password + "@/postgres?host=/run/berth/" + d.Status.Appliance + "/postgres"
}

// EndPostgres sends the embedded server a signal, and waits until another is ready.
func (d *Daemon) EndPostgres(signal syscall.Signal) {
	d.T.Helper()
	path := filepath.Join(d.State, "postgres", "server", "data", "postmaster.pid")
	lock, err := os.ReadFile(path)
	Check(d.T, err)
	pid, err := strconv.Atoi(strings.Fields(string(lock))[0])
	Check(d.T, err)
	Check(d.T, syscall.Kill(pid, signal))
	Eventually(d.T, func() error {
		if now, _ := os.ReadFile(path); !strings.Contains(string(now), "ready") || string(now) == string(lock) {
			return fmt.Errorf("PostgreSQL is not back after %v", signal)
		}
		return nil
	})
}

// AwaitSpares waits until that many have started.
func (d *Daemon) AwaitSpares(count int) {
	d.T.Helper()
	Eventually(d.T, func() error {
		if d.AwaitReady(); d.Status.Spares != count {
			return fmt.Errorf("%d spares have started, want %d", d.Status.Spares, count)
		}
		return nil
	})
}
