//go:build linux

package postgres

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"github.com/google/renameio/v2"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/process"
	"github.com/berth/berth/internal/durable"
	"github.com/berth/berth/internal/fsutil"
	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
	"github.com/berth/berth/netns"
)

const (
	superuser = "postgres"
	// The server sees its directories under fixed names, because pg_ctl passes them through a shell.
	seenHome    = "/postgres"
	seenSockets = "/sockets"
	// startTimeout leaves room for recovery after a crash.
	startTimeout = 10 * time.Minute
)

// Embedded describes a server that Berth runs itself.
type Embedded struct {
	// Programs is the directory of initdb, pg_ctl and postgres, and Major is their major version.
	Programs string
	Major    int
	// Dir keeps the data, the logs and the superuser's password.
	Dir string
	// Sockets is a directory with a short path, for the unix socket.
	Sockets string
	User    int
	Group   *process.Group
	// Budget is the most connections that tenants hold together.
	Budget int
	Log    *slog.Logger
}

type embedded struct {
	Embedded
	password   string
	postmaster *process.Process
	cancel     context.CancelFunc
	done       chan struct{}
}

// Start adopts the server that a previous daemon left running, or starts one, and restarts it whenever it ends.
// The running program must hand its arguments to RunHelper before anything else.
func Start(ctx context.Context, options Embedded) (*Server, error) {
	e := &embedded{Embedded: options, done: make(chan struct{})}
	if err := CheckData(e.Dir, e.Major); err != nil {
		return nil, err
	}
	if err := e.prepare(); err != nil {
		return nil, err
	}
	if err := e.launch(ctx); err != nil {
		return nil, errors.Join(err, e.Group.Remove())
	}
	background, cancel := context.WithCancel(context.WithoutCancel(ctx))
	e.cancel = cancel
	go e.supervise(background)

	cfg, err := pgxpool.ParseConfig("port=5432 sslmode=disable dbname=postgres user=" + superuser + " host=" + e.Sockets)
	if err != nil {
		return nil, errors.Join(err, e.stop())
	}
	cfg.ConnConfig.Password = e.password
	s, err := newServer(ctx, cfg, e.Budget)
	if err != nil {
		return nil, errors.Join(err, e.stop())
	}
	s.embedded = e
	if err := s.closeDefaultDatabases(ctx); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// closeDefaultDatabases also waits out the recovery of a server that was adopted while it started.
func (s *Server) closeDefaultDatabases(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	poll := retry.Policy{First: 100 * time.Millisecond, Max: 100 * time.Millisecond}
	err := poll.Do(ctx, 0, func(err error) bool { return !Transient(err) }, func() error {
		_, err := s.admin.Exec(ctx, `REVOKE ALL ON DATABASE postgres, template1 FROM PUBLIC`)
		return err
	})
	if err != nil {
		return fmt.Errorf("connect to PostgreSQL: %w", err)
	}
	return nil
}

func (e *embedded) prepare() error {
	for _, dir := range []string{e.Dir, filepath.Dir(e.Sockets), home(e.Dir), e.Sockets} {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return fmt.Errorf("make PostgreSQL's directories: %w", err)
		}
	}
	if err := errors.Join(own(home(e.Dir), e.User), own(e.Sockets, e.User)); err != nil {
		return fmt.Errorf("change the owner of PostgreSQL's directories: %w", err)
	}
	path := filepath.Join(e.Dir, "password")
	password, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) && !fsutil.Exists(dataDir(e.Dir)) {
		password = []byte(rand.Text())
		err = renameio.WriteFile(path, password, 0o600)
	}
	if err != nil {
		return fmt.Errorf("read or create PostgreSQL's password file: %w", err)
	}
	e.password = string(password)
	return nil
}

func (e *embedded) launch(ctx context.Context) (err error) {
	if fsutil.Exists(dataDir(e.Dir)) {
		if e.postmaster, err = e.adopt(); e.postmaster != nil || err != nil {
			return err
		}
	}
	// Backends of a killed server hold its shared memory until they are gone.
	if err := e.Group.Remove(); err != nil {
		return err
	}
	if err := e.Group.Limit(e.limits()); err != nil {
		return err
	}
	if !fsutil.Exists(dataDir(e.Dir)) {
		if err := e.initialise(ctx); err != nil {
			return err
		}
	}
	if err := errors.Join(CheckData(e.Dir, e.Major), clearLocks(dataDir(e.Dir), e.Sockets)); err != nil {
		return err
	}
	if err := e.runHelper(ctx, helperOrders{Data: filepath.Base(dataDir(e.Dir))}); err != nil {
		return err
	}
	if e.postmaster, err = e.adopt(); e.postmaster == nil && err == nil {
		err = fmt.Errorf("PostgreSQL exited right after it started: see %s", filepath.Join(home(e.Dir), "log"))
	}
	return err
}

// initialise makes the data directory under another name, so that the real name never holds a half-made one.
func (e *embedded) initialise(ctx context.Context) error {
	unfinished := unfinishedDir(e.Dir)
	if err := os.RemoveAll(unfinished); err != nil {
		return fmt.Errorf("remove an unfinished data directory: %w", err)
	}
	if err := errors.Join(clearLocks(unfinished, e.Sockets), e.runHelper(ctx, helperOrders{Data: filepath.Base(unfinished), ThenStop: true})); err != nil {
		return err
	}
	if err := errors.Join(os.Rename(unfinished, dataDir(e.Dir)), durable.SyncDir(home(e.Dir)), durable.SyncDir(e.Dir)); err != nil {
		return fmt.Errorf("move the new data directory into place: %w", err)
	}
	return nil
}

func (e *embedded) adopt() (*process.Process, error) {
	return process.Adopt(e.Group, e.User, func(args []string) bool {
		return filepath.Base(args[0]) == "postgres" && slices.Contains(args, "-D")
	})
}

func (e *embedded) limits() process.Limits {
	var host unix.Sysinfo_t
	_ = unix.Sysinfo(&host) // it fails only for a bad pointer
	return process.Limits{
		Memory:    max(int64(host.Totalram)*int64(host.Unit)/2, 512<<20),
		CPUs:      float64(runtime.NumCPU()),
		Processes: e.Budget + reserved + 128,
	}
}

// runHelper completes the orders, whose Data is a name in the server's home.
func (e *embedded) runHelper(ctx context.Context, orders helperOrders, more ...process.Mount) error {
	// The library checks health over TCP, which in an empty namespace nobody else can reach.
	network, err := netns.New()
	if err != nil {
		return err
	}
	defer network.Close()
	prefix := filepath.Dir(e.Programs)
	orders.Prefix, orders.Major, orders.Data = prefix, e.Major, filepath.Join(seenHome, orders.Data)
	orders.Password, orders.MaxConnections = e.password, e.Budget+reserved
	stdin, err := json.Marshal(orders)
	if err != nil {
		return err
	}
	log := filepath.Join(e.Dir, "start.log")
	if err := os.WriteFile(log, nil, 0o600); err != nil {
		return fmt.Errorf("start PostgreSQL: %w", err)
	}
	helper, err := process.Start(process.Spec{
		Args:     []string{"/proc/self/exe", helperArgument},
		Env:      []string{"PATH=/usr/bin:/bin", fmt.Sprint("PGCTLTIMEOUT=", int(startTimeout.Seconds()))},
		User:     e.User,
		Hostname: "postgres",
		Group:    e.Group,
		Network:  network,
		Mounts: append([]process.Mount{
			{Source: prefix},
			{Source: home(e.Dir), Target: seenHome, Writable: true},
			{Source: e.Sockets, Target: seenSockets, Writable: true},
		}, more...),
		Stdin: stdin,
		Log:   log,
	})
	if err != nil {
		return fmt.Errorf("start PostgreSQL: %w", err)
	}
	if err := helper.Wait(ctx); err != nil {
		return fmt.Errorf("start PostgreSQL: %w: %s (see %s and %s)", err, process.LastLine(log), log, filepath.Join(home(e.Dir), "log"))
	}
	return nil
}

func (e *embedded) supervise(ctx context.Context) {
	defer close(e.done)
	for {
		select {
		case <-ctx.Done():
			return
		case <-e.postmaster.Done():
		}
		e.Log.Warn("PostgreSQL exited; restarting it")
		for delays := (retry.Policy{First: time.Second, Max: 15 * time.Second}).Backoff(); ; {
			err := e.launch(ctx)
			if err == nil {
				break
			}
			delay := delays.NextBackOff()
			e.Log.Error("cannot start PostgreSQL", "err", err, "retryIn", delay)
			if !sleep.For(ctx, delay) {
				return
			}
		}
	}
}

func (e *embedded) stop() error {
	e.cancel()
	<-e.done
	var err error
	if e.postmaster != nil {
		// To PostgreSQL, SIGINT means: end the sessions, write a checkpoint and exit.
		err = e.postmaster.Stop(unix.SIGINT, 30*time.Second)
	}
	return errors.Join(err, e.Group.Remove(), os.RemoveAll(e.Sockets))
}
