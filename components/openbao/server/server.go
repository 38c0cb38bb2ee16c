//go:build linux

// Package server runs one tenant's OpenBao server: it starts or adopts the process, initialises and unseals it, and is the
// only client that the server admits.
//
// The process has no way to PostgreSQL and no password. It talks to a unix socket on which the daemon lends it connections,
// so it goes on across a restart of the daemon, and loses its data when another daemon opens the database.
package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/netns"
)

const (
	checkInterval = 5 * time.Second
	// patience bounds a start, and is how long a server may hang before it is ended.
	patience = time.Minute
	maxPause = 30 * time.Second
)

// ErrStarting is the state of a server that has not failed, and does not serve yet.
var ErrStarting = errors.New("the vault is starting")

// Place is where a server's process runs.
type Place struct {
	User  int
	Group *process.Group
}

// Options describe a server.
type Options struct {
	Place
	Network  *netns.Tenant
	Hostname string
	// Program returns the path of bao, and may fetch it first.
	Program func(context.Context) (string, error)
	// Dir gets the configuration. Sockets has a short path, and must outlast a restart of the daemon.
	Dir, Sockets, LogFile string
	// CA signs the server and its one client. No process of the tenant's may have its key.
	CA *pki.Pair

	Postgres *postgres.Server
	Database string
	// Keys has the unseal key and the root token at KeysPath.
	Keys     vault.Vault
	KeysPath string

	// Changed is called when State has changed, and Written with each key that the owner has changed. Neither may block.
	Changed func()
	Written func(key string)
	Log     *slog.Logger
}

// State is what a server is doing.
type State struct {
	// PID is zero without a process.
	PID int
	// Err is nil while it serves. Its text is for the operator.
	Err error
}

// Server is safe for concurrent use.
type Server struct {
	options   Options
	transport *http.Transport
	state     atomic.Pointer[State]
	// pool and token are set before the state first says that the server serves.
	pool     atomic.Pointer[postgres.Pool]
	token    atomic.Pointer[string]
	requests *rate.Limiter
	turns    chan struct{}

	// Only Run uses these.
	process   *process.Process
	startedAt time.Time
	keys      keys
	relay     sync.WaitGroup
}

// New returns a server that is starting, once Run is called.
func New(options Options) *Server {
	s := &Server{options: options, requests: rate.NewLimiter(requestRate, requestBurst), turns: make(chan struct{}, maxInFlight)}
	s.transport = &http.Transport{DialTLSContext: s.dial, MaxIdleConnsPerHost: maxInFlight, IdleConnTimeout: time.Minute, DisableCompression: true}
	s.state.Store(&State{Err: ErrStarting})
	return s
}

// State returns the result of the last check.
func (s *Server) State() State { return *s.state.Load() }

// Run keeps the server serving until ctx ends, and then stops it.
func (s *Server) Run(ctx context.Context) {
	defer s.close()
	for delays := (retry.Policy{First: time.Second, Max: maxPause}).Backoff(); ; {
		err := s.tend(ctx)
		if ctx.Err() != nil {
			return
		}
		s.publish(err)
		pause, ended := checkInterval, (<-chan struct{})(nil)
		switch {
		case err == nil:
			delays.Reset()
			ended = s.process.Done()
		case errors.As(err, new(costly)):
			pause = delays.NextBackOff()
		default:
			pause = 2 * time.Second
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		case <-ended:
			s.options.Log.Warn("the cluster's vault exited; restarting it", "err", s.process.Wait(ctx))
		}
	}
}

// A costly failure took a process or a download, so the next try waits longer.
type costly struct{ error }

// tend does whatever is missing for the server to serve.
func (s *Server) tend(lifetime context.Context) (err error) {
	if s.process == nil {
		if s.process, err = s.options.adopt(); err != nil {
			return err
		}
	}
	if err := process.RotateLog(s.options.LogFile); err != nil {
		s.options.Log.Warn("cannot rotate the vault's log", "err", err)
	}
	if !s.alive() {
		if s.State().Err == nil {
			s.publish(ErrStarting)
		}
		// A host without the program gets no database either.
		if _, err := s.options.Program(lifetime); err != nil {
			return costly{err}
		}
	}
	ctx, cancel := context.WithTimeoutCause(lifetime, patience, fmt.Errorf("no answer within %s", patience))
	defer cancel()
	if !s.keys.complete() {
		if s.keys, err = s.prepare(ctx, lifetime); err != nil {
			return err
		}
	}
	if err := s.pool.Load().Ping(ctx); err != nil {
		return fmt.Errorf("reach the vault's database: %w", err)
	}
	if s.keys.Copied {
		if err := s.renew(lifetime); err != nil {
			return costly{err}
		}
		// That may have taken all of the time.
		return s.tend(lifetime)
	}
	if !s.alive() {
		if err := s.start(ctx, "kv"); err != nil {
			return err
		}
	}
	if err := s.unlock(ctx); err != nil {
		s.stop()
		return costly{err}
	}
	return nil
}

func (s *Server) alive() bool { return s.process != nil && s.process.Alive() }

func (s *Server) publish(err error) {
	next := State{Err: err}
	if s.alive() {
		next.PID = s.process.PID
	}
	if before := s.state.Swap(&next); before.PID != next.PID || fmt.Sprint(before.Err) != fmt.Sprint(err) {
		s.options.Changed()
	}
}

func (s *Server) close() {
	s.state.Store(&State{Err: errors.New("the vault has stopped")})
	s.stop()
	s.relay.Wait()
	if pool := s.pool.Load(); pool != nil {
		pool.Close()
	}
}
